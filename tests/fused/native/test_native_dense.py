import sys

import pytest
import torch

from dspark.exl3.backends.native.tiers import TIERS
from dspark.fused.native import dense
from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.types import Context, Listing
from support import dense_cases
from support.dense_cases import DenseInputs, Heads, each_attention, each_stored, span
from support.fused_cases import assert_same_bits

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.fixture(params=TIERS)
def each_tier(request, monkeypatch):
    monkeypatch.setattr(dense, "_TIER", TIERS[request.param])


@each_attention
def test_attention_reads_only_valid_cells(each_tier, dtype, heads, depth, window, spans, mask):
    dense_cases.check_attention(
        dense, DenseInputs(heads, "cpu", dtype).attention(depth, spans, window, **mask)
    )


@pytest.mark.parametrize("rows", [1023, 1024, 8193, 9000])
def test_a_context_is_split_and_joined(dtype, rows):
    dense_cases.check_attention(
        dense, DenseInputs(Heads(2, 2, 8), "cpu", dtype).attention(2, [span(rows)], 9000)
    )


def test_huge_scores_do_not_overflow(each_tier, dtype):
    dense_cases.check_huge_scores(dense, "cpu", dtype)


@pytest.mark.parametrize("form", ["qwen3", "latent"])
def test_a_request_stands_alone(each_tier, dtype, form):
    dense_cases.check_a_request_stands_alone(dense, "cpu", dtype, 1100, form)


@pytest.mark.parametrize("form", ["qwen3", "latent"])
def test_pages_give_what_a_ring_gives(each_tier, dtype, form):
    for ops in (dense, REFERENCE_OPS):
        dense_cases.check_pages(ops, "cpu", dtype, 1100, form)


def test_a_page_outside_the_pool_is_refused(dtype):
    inputs, table = DenseInputs(Heads(2, 2, 16), "cpu", dtype), torch.tensor([[0, 0], [1, 2]]).int()
    arguments = _, kv, layer, pool, _, positions = inputs.attention(3, [(5, 8)], 8)
    with pytest.raises(ValueError, match="page 2 is not one of the pool's 2"):
        dense.attend_grouped(*arguments, table)
    with pytest.raises(ValueError, match="slot 9 is not one of the table's 2"):
        dense.store_keys_and_values(kv, layer, pool, positions * 0, positions, Listing(table, positions))


def test_threads_change_no_bit(dtype):
    arguments = DenseInputs(Heads(2, 4, 64), "cpu", dtype).attention(7, [span(2000), span(5)], 2000)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(dense.attend_grouped(*arguments))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_a_huge_ring_is_touched_only_at_its_valid_rows(dtype):
    """Its last rows lie past 2^31 elements, and reading any other page would fault it in."""
    import resource

    inputs, window = DenseInputs(Heads(8, 1, 128), "cpu", dtype), 1 << 20
    queries, kv, layer, small, context, positions = inputs.attention(2, [span(40, window - 1)], 64)
    expected = dense.attend_grouped(queries, kv, layer, small, context, positions)
    ring = dense_cases.untouched((2, window, small.shape[2]), dtype)
    ring[1, -40:] = small[1, -40:]
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    got = dense.attend_grouped(queries, kv, layer, ring, context, positions)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 1000  # of a million or more
    assert_same_bits(got, expected)


@each_stored
def test_keys_and_values_are_stored(dtype, heads):
    dense_cases.check_store(dense, heads, "cpu", dtype)


def test_the_reference_is_plain_softmax_attention(dtype):
    from dspark.fused.reference.grouped_attention import norm_and_rotate, ring_rows

    arguments = DenseInputs(Heads(2, 3, 32), "cpu", dtype).attention(4, [(0, 49)], 50)
    queries, kv, layer, ring, _, positions = arguments
    rotated = norm_and_rotate(queries, layer.query_norm, layer, positions, dtype)
    keys, values = torch.cat([ring[1], ring_rows(kv, layer, positions, dtype)]).chunk(2, 1)
    heads = (x.double().unflatten(1, (-1, 32)).transpose(0, 1) for x in (rotated, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(0, 1)
    got = REFERENCE_OPS.attend_grouped(*arguments).double()
    assert (got - expected.flatten(1)).norm() / expected.norm() < (1e-6 if dtype == torch.float32 else 3e-3)


def test_a_misfit_is_refused_before_any_memory_is_touched(dtype):
    inputs = DenseInputs(Heads(2, 2, 16), "cpu", dtype)
    arguments = queries, kv, layer, ring, context, positions = inputs.attention(3, [span(4)], 8)
    for index, wrong, message in [
        (0, queries[:, :48], "`queries` must have shape"),
        (1, kv[:2], "`kv` must have shape"),
        (1, kv.double(), "expected torch.float32"),
        (3, ring[..., :48], "`ring` must have shape"),
        (3, ring[:, ::2], "must be contiguous"),
        (4, Context(inputs.indices([2]), *context[1:]), "slot 2 is not one of the ring's 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            dense.attend_grouped(*arguments[:index], wrong, *arguments[index + 1 :])
    with pytest.raises(ValueError, match="slot -1 is not"):
        dense.store_keys_and_values(kv, layer, ring, inputs.indices([0, 0, -1]), positions)
    assert ring[0].isnan().all()
