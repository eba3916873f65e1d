"""Ops that stage a product's input: the product then skips a launch, and no bit changes."""

from dataclasses import replace

import pytest
import torch

from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.launch import _handler, intercept_launches
from dspark.fused.triton import TRITON_OPS as OPS
from dspark.fused.triton import shares
from support.fused_cases import AWKWARD, Inputs, assert_same_bits
from support.interpreter import INTERPRETED
from support.products import EXACT, random_choices, random_expert, worst_row_error

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory", "seeded")
WIDTH = 1030  # ragged, with several shares, and long enough for the product to split
SIZES = replace(AWKWARD, hidden=WIDTH, latent=WIDTH, copies=1)


def embed(i, rows, *readers):
    block = i.normal(rows, WIDTH), i.normal(WIDTH), i.indices([3] * rows), i.indices([9]), 1
    return OPS.embed_block(*block, i.norm(WIDTH), i.dtype, readers)


def split(i, rows, *readers):
    weights = i.norm(WIDTH), i.norm(SIZES.head_size), i.record("v41")
    projected, positions = i.normal(rows, WIDTH + SIZES.head_size), i.indices([5] * rows)
    return OPS.split_query_and_kv(projected, *weights, positions, i.dtype, readers)


def enter(carry):
    return lambda i, rows, *readers: OPS.enter_sublayer(
        i.streams(rows), i.normal(rows, WIDTH), i.site(1), i.norm(WIDTH), carry, readers
    )


# name: a call that gives a tuple, and where in it the staged rows are
WRITERS = {
    "prescale_taps": (
        lambda i, n, *r: [OPS.prescale_taps(i.normal(n, WIDTH, scale=1e5, dtype=i.dtype), r)],
        0,
    ),
    "rms_norm": (lambda i, n, *r: [OPS.rms_norm(i.normal(n, WIDTH), i.norm(WIDTH), i.dtype, r)], 0),
    "enter_sublayer": (enter(True), 1),
    "enter_sublayer_v4": (enter(False), 1),
    "split_query_and_kv": (split, 0),
    "close_block": (
        lambda i, n, *r: OPS.close_block(
            i.streams(2 * n), i.normal(2 * n, WIDTH), i.norm(WIDTH), 2, 1, None, r
        ),
        1,
    ),
    "embed_block": (embed, 1),
    "add_and_norm": (
        lambda i, n, *r: OPS.add_and_norm(
            i.normal(n, WIDTH, dtype=i.dtype), i.normal(n, WIDTH), None, i.norm(WIDTH), r
        ),
        1,
    ),
    "convolve": (
        lambda i, n, *r: [OPS.convolve(i.normal(n, WIDTH, dtype=i.dtype), i.convolution(n, WIDTH, n), r)],
        0,
    ),
    "swiglu": (lambda i, n, *r: OPS.swiglu(i.normal(n, 2 * WIDTH), i.dtype, r), 0),
}


@pytest.fixture
def seeded():
    torch.manual_seed(0)


def noting_launches(function, *args, run=True):
    launches, handler = [], _handler.get()
    with intercept_launches(lambda launch: (launches.append(launch), run and handler(launch))):
        return function(*args), launches


def assert_staged_as_the_product_would(product, x):
    """Compares the buffers that each product launch is handed, which is cheaper than multiplying."""
    _, [staged] = noting_launches(product, x, run=False)
    _, [transform, plain] = noting_launches(product, x.clone(), run=False)
    _handler.get()(transform)
    assert staged.name == plain.name == "exl3_product"
    assert_same_bits(staged.args[:4], plain.args[:4])


@pytest.mark.parametrize("name", WRITERS)
def test_an_op_stages_what_the_product_would(device, name):
    (write, place), backend = WRITERS[name], TritonBackend(device, torch.bfloat16)
    product = backend.linear(
        [random_matrix("exl3", WIDTH, 8, bits=1) for _ in range(1 + (name == "rms_norm"))]
    )
    results = write(Inputs(SIZES, device, torch.bfloat16), 2, product)
    assert_same_bits(results, write(Inputs(SIZES, device, torch.bfloat16), 2))
    assert_staged_as_the_product_would(product, results[place])


def test_several_readers_of_any_format_and_few_programs_a_row(device, dtype, monkeypatch):
    monkeypatch.setattr(shares, "_RESIDENT_WARPS", 2 * 9 * 8)  # two programs for each row
    backend = TritonBackend(device, dtype)
    mixed = backend.linear([random_matrix(format, WIDTH, 8) for format in ("exl3", "fp4", "exl3")])
    single, plain = (backend.linear([random_matrix(format, WIDTH, 8)]) for format in ("exl3", "dense"))
    grouped = backend.grouped_linear([random_matrix("exl3", WIDTH // 2, 8)] * 2)
    [x], [launch] = noting_launches(
        WRITERS["rms_norm"][0], Inputs(SIZES, device, dtype), 9, plain, mixed, grouped, single, abs
    )
    assert (launch.grid, len(launch.args[1])) == ((9, 2), 2)
    for product in (mixed, single):
        assert_staged_as_the_product_would(product, x)


def test_a_staged_product_can_be_repeated(device):
    product = TritonBackend(device, torch.bfloat16).linear([random_matrix("exl3", WIDTH, 8, bits=1)])
    [x] = WRITERS["rms_norm"][0](Inputs(SIZES, device, torch.bfloat16), 1, product)
    assert_same_bits([product(x), product(x)], [product(x.clone())] * 2)
    del x
    assert not product._products[0]._staged


def test_route_does_a_banks_first_step_for_few_rows(device):
    shared, *routed = (random_expert("dense", 128, 16) for _ in range(4))
    inputs = Inputs(SIZES, device, torch.bfloat16)
    bank = TritonBackend(device, torch.bfloat16).expert_bank(routed, shared, 10.0)
    x, logits, bias = inputs.normal(9, 128, dtype=torch.bfloat16), inputs.normal(9, 3), inputs.normal(3)
    many = OPS.route(logits, bias, 2, 1.5, bank, x)
    expected, launches = noting_launches(bank, x, *many)
    assert len(launches) == 3
    few = x[4:].clone()
    choices = OPS.route(logits[4:].clone(), bias, 2, 1.5, bank, few)
    assert_same_bits(choices, [each[4:] for each in many])
    for _ in range(2):
        out, launches = noting_launches(bank, few, *choices)
        assert len(launches) == 2
        assert_same_bits(out, expected[4:])
    assert len(noting_launches(bank, few.clone(), *choices, run=False)[1]) == 3


@pytest.mark.parametrize(("rows", "experts", "top_k"), [(512, 128, 3), (70, 2, 2), (20, 300, 6)])
def test_every_slot_is_in_one_group_of_its_expert(device, rows, experts, top_k):
    expert = random_expert("dense", 128, 16)
    bank = TritonBackend(device, torch.bfloat16).expert_bank([expert] * experts, expert, 10.0)
    ids, weights = (tensor.to(device) for tensor in random_choices(rows, experts, top_k))
    x = torch.zeros(rows, 128, dtype=torch.bfloat16, device=device)
    _, [sort, *_] = noting_launches(bank, x, ids, weights, run=False)
    _handler.get()(replace(sort, grid=(1,)))  # the program that lists the groups
    groups, size = sort.args[0].groups.cpu(), sort.args[3]
    used = groups[: groups[:, 2].count_nonzero()]
    assert 1 <= used[:, 2].min() <= used[:, 2].max() <= size
    listed = sorted((first + i, expert) for expert, first, count in used.tolist() for i in range(count))
    assert listed == list(enumerate(sorted([0] * rows + (ids + 1).flatten().tolist())))


def test_split_experts_finish_each_block_once_and_after_all_its_sums(device):
    """`checked_memory` is the judge. Both products split, and the experts share some rows."""
    width = 10 * 128 + 1
    bank = [random_expert("dense", width, 8)], random_expert("dense", width, 8), 10.0
    wide = [random_expert("dense", 8, width)], random_expert("dense", 8, width), 10.0
    for experts, x in ((bank, torch.randn(2, width).bfloat16()), (wide, torch.randn(2, 8).bfloat16())):
        inputs = x, *random_choices(2, 1, 1)
        out = TritonBackend(device, torch.bfloat16).expert_bank(*experts)(*(t.to(device) for t in inputs))
        assert worst_row_error(out, EXACT.expert_bank(*experts)(*inputs)) < 2e-3


if INTERPRETED:

    def test_sums_read_without_a_counter_would_show(device, monkeypatch):
        from triton.runtime.errors import InterpreterError

        from dspark.exl3.backends.triton import exl3_linear

        monkeypatch.setattr(exl3_linear, "is_last", lambda *_: True)
        product = TritonBackend(device, torch.bfloat16).linear([random_matrix("fp4", WIDTH, 8)])
        with pytest.raises(InterpreterError, match="race: another program"):
            product(torch.zeros(1, WIDTH, dtype=torch.bfloat16))
