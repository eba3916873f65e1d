"""Compares the fast path with the references, on the machine that will run it.

Two correct drafters can part ways at a near tie, so whole drafts are never compared. Each kernel is
checked alone, on the inputs that the fast path gives it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from ...exl3.backends.reference import ReferenceBackend
from ...fused.ops import REFERENCE_OPS
from ...fused.reference.sampling import choose
from ...fused.reference.selector import selector_scores
from ...fused.types import CANDIDATES, Context, Drafts, KvFormat, Sampling, SamplingControls
from ...protocol.window import PAGE_ROWS
from ..checkpoint.weights import Weights
from ..errors import SelfCheckError
from ..families.recognition import build_model
from ..model.base import Anchors, Model, Paged
from ..model.config import Config
from ..model.heads import predecessors
from ..model.parts import LoadedParts, Parts, Product, WrappedParts, read_expert
from ..runtime.buffers import Request, Rows
from ..runtime.output import planes, unpack_candidates, unpack_drafts
from ..runtime.runner import GraphKey, Runner
from ..runtime.storage import SCRATCH_PAGES, Storage, pages_of_window

# Relative L2 error. A wrong kernel is off by about 1; these allow for rounding, fp16 sums included.
_LIMITS = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
_RECORD_LIMIT = 3e-2  # a value may land on the other side of an FP8 rounding step
_RECORD_OPS = ("store_context", "split_query_and_kv")
_NEGLIGIBLE_CHANCE = 1e-20
_NO_CANDIDATE = -1e30  # a logit that has no chance, and can still be subtracted from itself
_FEW_ROWS = 8  # products take other kernels above this
_MANY_ROWS, _MANY_REQUESTS = 40, 8  # a card then takes wide tiles, and merges attention's strands
_PROBE_WINDOW = 1000  # at most: enough for attention to split its work, and cheap
_PROBE_POSITION = 70_001  # large enough to show a poor reduction of RoPE angles


@dataclass(frozen=True)
class KernelCheck:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class _ReferenceParts(LoadedParts):
    """Reads only the experts that a call uses: a second copy of a bank might not fit."""

    def expert_bank(self, prefix: str) -> Any:
        routed, shared, swiglu_limit = self._weights.layout.banks[prefix]

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            used, renumbered = expert_ids.unique(return_inverse=True)
            experts = (read_expert(self._weights, routed[index]) for index in used.tolist())
            bank = self._backend.expert_bank(experts, read_expert(self._weights, shared), swiglu_limit)
            return bank(x, renumbered, weights)

        return run


def check_kernels(weights: Weights, parts: Parts, kv_format: KvFormat) -> None:
    if failed := [check for check in compare_kernels(weights, parts, kv_format) if not check.passed]:
        listed = "; ".join(f"{c.name} is off by {c.error:.2g} (limit {c.limit:.2g})" for c in failed[:4])
        raise SelfCheckError(
            f"kernels disagree with their references on {parts.device}: {listed}. "
            "Run `dspark doctor`, or choose another back end with --exl3-backend"
        )


@torch.inference_mode()
def compare_kernels(weights: Weights, parts: Parts, kv_format: KvFormat) -> list[KernelCheck]:
    """Runs probe rounds with each op and product beside its reference. Gives each one's worst error."""
    config, device, dtype = weights.config, parts.device, parts.dtype
    errors: dict[str, float] = {}
    writers = WeakTensorKeyDictionary()  # the name of what made each tensor

    def paired(name: str, fast: Product, pick: Callable[[Parts], Product]) -> Product:
        def run(*args: Any) -> Any:
            # Built for this call and then dropped, so only one reference part is resident at a time.
            reference = pick(
                _ReferenceParts(weights, ReferenceBackend(device, dtype), REFERENCE_OPS, device, dtype)
            )
            compare = _COMPARISONS.get(name.rpartition(".")[2], _compare_results)
            result, error = compare(fast, reference, args)
            blamed = name
            if error > limit(name) and not hasattr(REFERENCE_OPS, name) and compare is _compare_results:
                blamed = _blame(name, fast, reference, args, writers, limit(name))
            errors[blamed] = max(errors.get(blamed, 0.0), error)
            writers.update((leaf, name) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
            return result

        return fast if fast is getattr(REFERENCE_OPS, name, None) else run

    def limit(name: str) -> float:
        return _RECORD_LIMIT if name in _RECORD_OPS and kv_format != "none" else _LIMITS[dtype]

    _probe(build_model(config, WrappedParts(parts, paired), kv_format), config, device, dtype)
    return [KernelCheck(name, error, limit(name)) for name, error in errors.items()]


def _blame(
    name: str,
    fast: Product,
    reference: Product,
    args: tuple[Tensor, ...],
    writers: WeakTensorKeyDictionary,
    limit: float,
) -> str:
    """A copy of an input is never staged. So a product that passes on copies was failed by an op."""
    known = [writers[arg] for arg in args if arg in writers]
    if known and _compare_results(fast, reference, tuple(arg.clone() for arg in args))[1] <= limit:
        return f"{known[-1]} (staging for {name})"
    return name


def _probe_rounds(depth: int, device: torch.device) -> list[tuple[bool, int, int]]:
    """(sampled, requests, inserted rows): one round for each set of kernels that the device has."""
    rounds = [(False, 1, 3), (True, _FEW_ROWS // depth + 1, _FEW_ROWS + 1)]
    return rounds + [(False, max(_MANY_REQUESTS, _MANY_ROWS // depth), _MANY_ROWS)] * (device.type == "cuda")


def _probe(model: Model, config: Config, device: torch.device, dtype: torch.dtype) -> None:
    """The first round has a short context, and the others a full window."""
    window, depth, stop = min(config.window, _PROBE_WINDOW), config.block_size, _PROBE_POSITION
    pages = pages_of_window(window) * any(config.paged_stages)
    ring, pool, table = Storage.outline(replace(config, window=window), 1, pages, dtype).allocated(device)
    generator = torch.Generator(device).manual_seed(0)
    ring.normal_(generator=generator)
    pool.normal_(generator=generator)
    scattered = torch.randperm(pages, generator=generator, device=device)
    if table is not None:
        table[1] = scattered
    for sampled, batch, rows in _probe_rounds(depth, device):
        rows = min(rows, window)
        positions, stop = torch.arange(stop, stop + rows, device=device), stop + rows
        slots, ones = torch.ones_like(positions), torch.ones(batch, dtype=torch.int64, device=device)
        context = Context(
            ones, ones * (stop - (window if rows > _FEW_ROWS or sampled else rows)), ones * (stop - 1)
        )
        paged = None
        if table is not None:
            paged = Paged(pool, table, context.starts, slots, scattered[positions // PAGE_ROWS % pages])
        model.insert(ring, slots, positions, _probe_taps(rows, config).to(device, dtype), paged)
        # Two kinds of request, so that the reference needs few experts.
        anchors = (ones.cumsum(0) % 2 + 1) * (config.vocab_size // 3)
        limit = ones[:1] * (stop + depth - 2)  # clamps the last row
        block = ring, context, Anchors(anchors, model.embed(anchors)), limit, depth
        n_out = 1 if batch >= _MANY_REQUESTS else depth - config.first_draft_row  # logits are large
        packed = torch.zeros(planes(sampled), batch, n_out, dtype=torch.int32, device=device)
        if sampled:
            controls = SamplingControls(anchors, 20 * ones, ones.double())
            model.sample(*block, unpack_drafts(packed), controls, unpack_candidates(packed), paged)
        else:
            model.draft(*block, unpack_drafts(packed), paged=paged)


def check_replay(runner: Runner, config: Config) -> None:
    """Each graph must give its eager step's bits, on inputs unlike those it was captured with."""
    (ring, pool, table), scratch = runner.storage, runner.storage.scratch_slot
    most_rows = min(config.window, ring.shape[2]) if len(ring) else config.window
    if table is not None:
        most_rows = min(most_rows, SCRATCH_PAGES * PAGE_ROWS)

    def outcome(key: GraphKey, run: Callable[[], None]) -> tuple[Tensor, ...]:
        count = min(key.insert_rows, most_rows)
        rows = Rows([scratch] * count, range(count), [_probe_taps(count, config)])
        # The padding rows all write cell 0, in no fixed order, so it is left out.
        requests = [
            Request(scratch, 1, count - 1, index % config.vocab_size, index, 20, 1.0)
            for index in range(key.batch)
        ]
        cells = ring[
            :, scratch, : key.insert_rows + _PROBE_WINDOW
        ].zero_()  # a long window is too big to copy
        pages = pool[:, : runner.storage.first_page].zero_()
        runner.inputs.fill(key.batch, requests, rows)
        runner.outputs.zero_()
        run()
        out = runner.output(key, key.batch, key.n_out)
        return cells[:, 1:].clone(), pages.flatten(1, 2)[:, 1:].clone(), *out._fields

    for key, replay in runner.graphs.items():
        if getattr(replay, "func", None) == runner.run_eagerly:
            continue  # nothing was captured: this is the eager step itself
        eager = outcome(key, lambda: runner.run_eagerly(key))  # noqa: B023 (called at once)
        if not all(map(torch.equal, eager, outcome(key, replay))):
            raise SelfCheckError(f"replaying {key} on {ring.device} differs from running it eagerly")


def _probe_taps(rows: int, config: Config) -> Tensor:
    taps = torch.randn(rows, config.tap_width, generator=torch.Generator().manual_seed(0))
    taps[1:2] *= 1e5  # real taps pass fp16's range
    return taps


def _relative_error(got: Tensor, expected: Tensor) -> float:
    """Of the worst row, so that one huge row can't hide the rest."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(got, expected) else torch.inf
    pieces = (tensor.reshape(len(tensor), -1).split(_FEW_ROWS) for tensor in (got, expected))
    errors = torch.cat(
        [
            (ours.double() - theirs).norm(dim=1) / theirs.double().norm(dim=1).clamp(min=1e-30)
            for ours, theirs in zip(*pieces, strict=True)
        ]
    )
    return errors.nan_to_num(nan=torch.inf).max().item()


def _compare_results(fast: Product, reference: Product, args: tuple[Any, ...]) -> tuple[Any, float]:
    result, expected = fast(*args), reference(*args)
    error = max(map(_relative_error, tree_leaves(result), tree_leaves(expected)))
    return result if error < torch.inf else expected, error  # a NaN would get every later kernel blamed


def _compare_stores(fast: Product, reference: Product, args: tuple[Any, ...]) -> tuple[None, float]:
    *source, ring, slots, positions = args
    expected = ring.clone()
    fast(*args)
    reference(*source, expected, slots, positions)
    return None, _relative_error(ring.flatten(0, -2), expected.flatten(0, -2))


def _compare_listed_stores(fast: Product, reference: Product, args: tuple[Any, ...]) -> tuple[None, float]:
    """The pages are listed in blank tables, so that a kernel which lists none shows."""
    *store, listing = args
    got, expected = (listing and listing._replace(table=torch.full_like(listing.table, -1)) for _ in range(2))
    _, error = _compare_stores(lambda *a: fast(*a, got), lambda *a: reference(*a, expected), tuple(store))
    return None, max(error, _relative_error(got.table, expected.table)) if listing else error


def _compare_routes(fast: Product, reference: Product, args: tuple[Any, ...]) -> tuple[Any, float]:
    """Experts are compared by their scores, so that either side of a tie passes."""
    logits, bias = args[:2]
    result, expected = fast(*args), reference(*args)
    if not 0 <= result[0].min() <= result[0].max() < len(bias):
        return expected, torch.inf
    scores = torch.nn.functional.softplus(logits).sqrt() + bias
    score_error = _relative_error(scores.gather(1, result[0]), scores.gather(1, expected[0]))
    same = (result[0] == expected[0]).all(1, keepdim=True)
    return result, max(score_error, _relative_error(torch.where(same, result[1], expected[1]), expected[1]))


def _compare_picks(fast: Any, reference: Any, args: tuple[Any, ...]) -> tuple[None, float]:
    """Each position is checked after the fast path's own earlier pick. Ids may differ at a near tie."""
    base, hidden, anchors, *selector, out, sampling = args
    fast(*args)
    before = predecessors(anchors, out.ids)
    got = Drafts(*(field.reshape(-1, 1) for field in out))
    expected = tree_map_only(Tensor, torch.empty_like, got)
    reference(base, hidden, before, *selector, expected)
    logits = selector_scores(base, hidden, before, *selector) if selector else base + reference.bias(before)
    size = logits.nan_to_num(neginf=0).abs().amax(1, keepdim=True)
    if sampling:
        target_ids = None if selector else reference.target_ids
        missed_by = _draw_errors(logits.clamp(min=_NO_CANDIDATE), target_ids, out.ids, sampling)
    else:
        missed_by = torch.where(got.ids == expected.ids, 0, expected.margins)
    logit_error = torch.maximum(missed_by, (got.margins - expected.margins).abs())
    errors = logit_error / size, (got.confidences - expected.confidences).abs()
    return None, torch.cat(errors).nan_to_num(nan=torch.inf).max().item()


def _draw_errors(logits: Tensor, target_ids: Tensor | None, ids: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 1], in logits, so that candidates may swap at a near tie. A wrong draw from them is infinite."""
    n_out, ranks = ids.shape[1], torch.arange(CANDIDATES, device=ids.device)
    seeds, top_ks, temperatures = (field.repeat_interleave(n_out) for field in sampling.controls)
    candidates, chances = sampling.candidate_ids.flatten(0, 1), sampling.probabilities.flatten(0, 1)
    tokens = torch.arange(logits.shape[1], device=ids.device) if target_ids is None else target_ids
    columns = torch.searchsorted(tokens, candidates).clamp(max=len(tokens) - 1)
    best, warmth = logits.topk(CANDIDATES).values, temperatures.float()[:, None]
    expected = torch.where(ranks < top_ks[:, None], best / warmth, -torch.inf).softmax(1)
    odds = (chances + _NEGLIGIBLE_CHANCE) / (expected + _NEGLIGIBLE_CHANCE)
    errors = torch.maximum((logits.gather(1, columns) - best).abs(), warmth * odds.log().abs()).amax(1)
    positions = sampling.lasts[:, None] + 2 + torch.arange(n_out, device=ids.device)
    sound = choose(candidates, chances, seeds, positions.flatten()) == ids.flatten()
    return torch.where(sound & (tokens[columns] == candidates).all(1), errors, torch.inf)[:, None]


_COMPARISONS: dict[str, Callable[..., tuple[Any, float]]] = {
    "store_context": _compare_stores,
    "store_keys_and_values": _compare_listed_stores,
    "route": _compare_routes,
    "markov_head": _compare_picks,
    "select_drafts": _compare_picks,
}
