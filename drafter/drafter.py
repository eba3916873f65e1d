"""The drafter as its users see it: resident weights, windows, and a graph runner."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from ..exl3.capture import capturer_for, uncaptured
from ..exl3.interface import Backend
from ..exl3.tuning import DEFAULT_SECONDS, Tuner, tuner_for
from ..fused.selection import select_ops
from ..protocol.arguments import DraftSampling, whole_number
from ..protocol.info import DrafterInfo
from . import arguments
from .arguments import Indices, Taps, whole_numbers
from .checkpoint.reading import Checkpoint
from .checkpoint.weights import Weights
from .checks.probe import Probe
from .checks.self_check import check_kernels, check_replay
from .families.recognition import build_model
from .loading import (
    POOL_SHARE,
    backend_and_dtype,
    default_storage,
    largest_graph_batch,
    least_storage,
    passing_needs,
    require_room,
    showing_progress,
    sized_config,
    spare_bytes,
)
from .model.config import MAX_DEPTH, MAX_GRAPH_BATCH, MAX_GRAPH_ROWS
from .model.fingerprint import fingerprint
from .model.parts import LoadedParts
from .runtime.buffers import Request, Rows
from .runtime.output import DraftOutput
from .runtime.pages import Pages
from .runtime.pool import Pool
from .runtime.runner import GraphKey, Runner, batch_ladder, graph_keys, on_device
from .runtime.sampling import with_sampling
from .runtime.tuning import tune_products
from .runtime.windows import PagedWindows, Windows

_TRACED_ROWS = 4096  # of a longer window, unless a traced context needs more


class Drafter:
    """Make one with `Drafter.load`, and use it from one thread at a time.

    Slots, positions and anchors may be tensors, arrays or lists. They are checked on the host, so
    passing them from the host saves a transfer. A `ValueError` leaves every window as it was.
    """

    @classmethod
    def load(
        cls,
        checkpoint: str | Path,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | str | None = None,
        kv_format: str | None = None,
        slots: int = 16,
        max_model_len: int | None = None,
        *,
        window: int | None = None,
        pool_mib: int | None = None,
        pool_share: float = POOL_SHARE,
        target: str | Path | None = None,
        block_layout: str | None = None,
        tap_ids: str | None = None,
        ignore_keys: str | Sequence[str] | None = None,
        exl3_backend: str = "auto",
        markov_cache_mib: int = 0,
        tune_seconds: float = DEFAULT_SECONDS,
        progress: bool = False,
    ) -> Self:
        """Loads a folder, a hub id, or "demo" for the bundled drafter.

        `dtype` defaults to bfloat16 on CUDA, and on a CPU to float32 with integer EXL3 products; asking for
        float32 makes those exact too. `kv_format` defaults to the family's own.
        `window` limits a dense drafter's context rows per slot. `target` is the folder or hub id that lends a
        missing embedding or head. `block_layout` ("anchor" or "mask") and `tap_ids` ("input" or "output")
        settle what a config leaves open; the error says when one is needed. `tune_seconds` is the time, here
        and in `capture`, for measuring which launches suit a card that hasn't been tuned for this drafter.
        `ignore_keys` names unknown config keys that the caller knows not to change the maths.
        `pool_mib` sizes the pool of pages. Without it, the pool takes `pool_share` of the spare memory.
        """
        device = arguments.usable_device(device)
        tuner = tuner_for(device, tune_seconds)
        backend, dtype = backend_and_dtype(device, dtype, exl3_backend, tuner)
        return cls(
            Checkpoint(
                checkpoint, target=target, block_layout=block_layout, tap_ids=tap_ids, ignore_keys=ignore_keys
            ),
            backend,
            device,
            dtype,
            kv_format=kv_format,
            slots=slots,
            max_model_len=max_model_len,
            window=window,
            pool_mib=pool_mib,
            pool_share=pool_share,
            markov_cache_mib=markov_cache_mib,
            tuner=tuner,
            progress=progress,
        )

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        device: torch.device,
        dtype: torch.dtype,
        *,
        kv_format: str | None = None,
        slots: int = 16,
        max_model_len: int | None = None,
        window: int | None = None,
        pool_mib: int | None = None,
        pool_share: float = POOL_SHARE,
        markov_cache_mib: int = 0,
        tuner: Tuner | None = None,
        progress: bool = False,
    ) -> None:
        """Private: use `Drafter.load`."""
        self._config = weights.config
        length = self._checked_length(max_model_len)
        config = self._config = sized_config(weights.config, window, length)
        self._weights, self._device, self._backend_name = weights, device, backend.name
        self._kv_format = config.kv_format(kv_format)
        self._tuner, self._progress = tuner or tuner_for(device), progress
        cache_bytes = whole_number("markov_cache_mib", markov_cache_mib, 0, 1 << 20) << 20
        if cache_bytes and not weights.layout.markov:
            raise ValueError("only a vanilla Markov head has rows to cache; leave out --markov-cache-mib")
        if not (isinstance(pool_share, int | float) and 0 <= pool_share <= 1):
            raise ValueError(f"pool_share must be a number from 0 to 1, not {pool_share!r}")
        outline = least_storage(config, slots, dtype, pool_mib)
        on_host = weights.tensor_outline(weights.layout.embedding).nbytes if device.type == "cuda" else 0
        require_room(torch.device("cpu"), {"embedding": on_host})
        needs = {
            "weights": weights.nbytes - on_host,
            "windows": outline.window_bytes,
            "pages": outline.pool.nbytes,
        }
        require_room(device, needs | {"Markov cache": cache_bytes} | passing_needs(weights))

        with self._setting_up(), showing_progress(weights, progress):
            self._parts = LoadedParts(weights, backend, select_ops(backend.name), device, dtype, cache_bytes)
            self._model = build_model(config, self._parts, self._kv_format)
            if pool_mib is None:
                stands_in = device.type != "cuda" and backend.name == "triton"  # for a card of unknown size
                spare = None if stands_in or device.type == "meta" else spare_bytes(weights, outline, device)
                outline = default_storage(config, outline, spare, pool_share, window)
            storage = self._storage = outline.allocated(device)
            self._last_position = torch.tensor([length - 1], device=device)
            self._runner = self._new_runner(())
        self._pool = Pool(storage.first_page, storage.pool.shape[1])
        self._windows = (Windows if storage.table is None else PagedWindows)(config, storage, self._pool)
        self._pages = Pages(storage, self._pool, self._windows, self._runner)
        identity = weights.identity()
        self._info = DrafterInfo(
            family=config.family,
            identity=identity,
            fingerprint=fingerprint(identity, config, self._kv_format),
            target=weights.target,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            tap_layers=config.tap_layers,
            target_layers=config.target_layers,
            block_size=config.block_size,
            first_draft_row=config.first_draft_row,
            window=config.window,
            window_is_limit=config.window_is_limit,
            max_model_len=length,
            slots=storage.scratch_slot,
            device=str(device),
            dtype=str(dtype).removeprefix("torch."),
            kv_format=self._kv_format,
            backend=backend.name,
        )

    @property
    def info(self) -> DrafterInfo:
        return self._info

    @property
    def pages(self) -> Pages:
        return self._pages

    @property
    def cut_slots(self) -> Set[int]:
        """The slots whose last draft saw less than the window rule gives them, as when the pool ran out."""
        return self._windows.cut_slots

    @property
    def probe(self) -> Probe:
        return Probe(
            self._weights,
            self._config,
            self._kv_format,
            self._parts,
            self._model,
            self._storage,
            self._pool,
            self._last_position,
            self._runner,
        )

    @property
    def depths(self) -> tuple[int, ...]:
        """The depths that have been captured."""
        return tuple(sorted({key.depth for key in self._runner.keys if key.batch}))

    def capture(
        self,
        batch_sizes: Sequence[int] | None = None,
        depths: Sequence[int] | None = None,
        n_outs: Sequence[int] | None = None,
        insert_rows: Sequence[int] = (8, 16, 32, 64, 128),
        *,
        sampled: bool = False,
    ) -> None:
        """Captures a graph per (batch, depth, n_out) and per insert size, adding to any earlier ones.

        `batch_sizes` defaults to a ladder up to the number of slots, `depths` to the trained block and one
        less, and `n_outs` to their drafts. `sampled` captures each key for sampled drafts as well. Windows
        are kept.
        """
        block, first = self._config.block_size, self._config.first_draft_row
        depths = self._config.default_depths if depths is None else depths
        depths = whole_numbers("depths", depths, first + 1, MAX_DEPTH)
        n_outs = [depth - first for depth in depths] if n_outs is None else n_outs
        if batch_sizes is None:
            most = largest_graph_batch(
                self._weights, self._info.slots, max(depths, default=block), self._device
            )
            batch_sizes = batch_ladder(most)
        keys = graph_keys(
            whole_numbers("batch_sizes", batch_sizes, 1, MAX_GRAPH_BATCH),
            depths,
            whole_numbers("n_outs", n_outs, 1, MAX_DEPTH),
            whole_numbers("insert_rows", insert_rows, 1, MAX_GRAPH_ROWS),
            sampled,
            first,
        )
        with self._setting_up():
            if self._tuner and self._backend_name != "reference":
                model = self._parts, self._config, self._kv_format
                tune_products(self._tuner, *model, self._storage, self._last_position, keys, self._progress)
            self._runner = self._pages.runner = self._new_runner({*keys, *self._runner.keys})

    def has_graph(self, batch: int, depth: int, n_out: int) -> bool:
        """Whether exactly this key was captured. Smaller batches and n_outs replay a larger key's graph."""
        return GraphKey(batch, depth, n_out) in self._runner.graphs

    def insert(self, slots: Indices, positions: Indices, taps: Taps) -> None:
        """Adds context rows: one slot and one position for each row of taps [rows, tap width].

        Rows that don't follow a slot's last position start a new run (a gap) or void later ones (a rewind).
        """
        rows = self._admit(slots, positions, taps)
        with on_device(self._device):
            self._runner.insert(rows)

    def draft(
        self,
        slots: Indices,
        anchors: Indices,
        last_positions: Indices,
        depth: int | None = None,
        n_out: int | None = None,
        context_start: Indices | None = None,
        *,
        sampling: Sequence[DraftSampling | None] | None = None,
    ) -> DraftOutput:
        """Drafts for anchors that sit at `last_positions` + 1. `context_start` hides older rows.

        `sampling` has an entry for each request; None, there or for the whole, drafts greedily.
        """
        depth, n_out = self._checked_lengths(depth, n_out)
        requests = self._checked_requests(slots, anchors, last_positions, context_start, sampling)
        with on_device(self._device):
            return self._runner.draft(self._clip(requests), depth, n_out, Rows(), sampling is not None)

    def step(
        self,
        slots: Indices,
        anchors: Indices,
        last_positions: Indices,
        *,
        tap_slots: Indices,
        tap_positions: Indices,
        taps: Taps,
        depth: int | None = None,
        n_out: int | None = None,
        sampling: Sequence[DraftSampling | None] | None = None,
    ) -> DraftOutput:
        """`insert`, then `draft`. A usual decode round takes one upload and one graph."""
        depth, n_out = self._checked_lengths(depth, n_out)
        requests = self._checked_requests(slots, anchors, last_positions, None, sampling)
        rows = self._admit(tap_slots, tap_positions, taps)
        with on_device(self._device):
            return self._runner.draft(self._clip(requests), depth, n_out, rows, sampling is not None)

    def trace(
        self,
        slots: Indices,
        anchors: Indices,
        last_positions: Indices,
        *,
        depth: int | None = None,
        context_start: Indices | None = None,
    ) -> dict[str, Tensor]:
        """Drafts eagerly on the serving kernels, and returns the intermediate tensors by name.

        Each is [batch, rows, ...], but for `stageS.context_kv`: [batch, window, ring width], oldest
        position first, with zeros where the window has no row. Of a window over 4,096 rows it has
        that many, or as many as the longest context.
        """
        depth, n_out = self._checked_lengths(depth, None)
        requests = self._clip(self._checked_requests(slots, anchors, last_positions, context_start))
        batch = whole_number("the number of traced requests", len(requests), 1, self._runner.inputs.batch)
        key, seen = GraphKey(batch, depth, n_out), {}

        def observe(name: str, value: Tensor) -> None:
            seen[name] = value.unflatten(0, (batch, -1))

        with on_device(self._device):
            self._runner.inputs.fill(batch, requests, Rows())
            self._runner.run_eagerly(key, observe)
            out = self._runner.output(key, batch, n_out)
            base, hidden = (seen[name].flatten(0, 1) for name in ("base_logits", "head_hidden"))
            anchors = self._runner.inputs.anchors(batch).ids
            observe("logits", self._model.biased_logits(base, hidden, anchors, out.ids))
        length = min(self._config.window, max(_TRACED_ROWS, *(r.last + 1 - r.start for r in requests)))
        for stage, rows in enumerate(torch.stack([self._context_rows(r, length) for r in requests], 1)):
            seen[f"stage{stage}.context_kv"] = rows
        seen |= {"ids": out.ids, "confidences": out.confidences, "margins": out.margins}
        return {name: value.clone() for name, value in seen.items()}

    def main_x(self, taps: Tensor) -> Tensor:
        """The projected and normed taps [rows, hidden], from which every stage's context rows are made."""
        [piece] = arguments.tap_pieces([taps], self._config.tap_width)
        if not len(piece):
            return self._storage.ring.new_empty(0, self._config.hidden_size)
        with on_device(self._device):
            return self._model.main_x(piece.to(self._storage.ring).contiguous())

    def held_range(self, slot: int) -> range:
        """The positions that a slot's window holds."""
        return self._windows.held[whole_number("slot", slot, 0, self._info.slots - 1)]

    def reset_slots(self, slots: Indices) -> None:
        """Empties the slots' windows, for new requests, and frees their pages."""
        for slot in self._checked_slots(slots):
            self._windows.reset(slot)

    def set_query_clamp(self, max_model_len: int | None) -> None:
        """Sets the length limit. Context lies below it; block rows past it rotate as its last position."""
        self._info = replace(self._info, max_model_len=self._checked_length(max_model_len))
        self._last_position.fill_(self._info.max_model_len - 1)

    def memory_table(self) -> dict[str, int]:
        """Bytes resident on the device, by component, without the CUDA context and the graphs' temporaries.

        Beside a card, the embedding stays in host memory. On a CPU, only pages that have been used count.
        """
        storage = self._storage
        pages = self._pool.touched if self._device.type == "cpu" else storage.pool.shape[1]
        table = self._parts.memory_table() | {"windows": storage.window_bytes}
        return (
            table
            | ({"pages": pages * storage.page_bytes} if pages else {})
            | {"buffers": self._runner.nbytes}
        )

    def self_check(self) -> None:
        """Compares each kernel with its reference and each graph with its eager step, on this device.

        Raises `SelfCheckError`, naming what differs. Windows are kept.
        """
        with self._setting_up():
            check_kernels(self._weights, self._parts, self._kv_format)
            check_replay(self._runner, self._config)

    def _new_runner(self, keys: Iterable[GraphKey]) -> Runner:
        # The reference back end reads expert ids on the host, which no graph can hold.
        capturer = uncaptured if self._backend_name == "reference" else capturer_for(self._device)
        return Runner(self._model, self._config, self._storage, self._last_position, keys, capturer)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Engines often load under inference mode or a default device. Our buffers must inherit neither."""
        with on_device(self._device), torch.inference_mode(False), torch.device("cpu"):
            yield

    def _admit(self, slots: Indices, positions: Indices, taps: Taps) -> Rows:
        pieces = arguments.tap_pieces(taps, self._config.tap_width)
        count = sum(map(len, pieces))
        slots = self._checked_slots(slots, count)
        positions = whole_numbers("positions", positions, 0, self._info.max_model_len - 1, count)
        return self._windows.admit(slots, positions, pieces)

    def _clip(self, requests: list[Request]) -> list[Request]:
        return list(map(self._windows.clip, requests))

    def _context_rows(self, request: Request, length: int) -> Tensor:
        positions = request.last + torch.arange(1 - length, 1, device=self._device)
        paged, in_ring = self._config.paged_stages, max(request.start, request.ring_start)
        starts = positions.new_tensor([request.start if is_paged else in_ring for is_paged in paged])
        rows = self._storage.rows(paged, request.slot, positions)
        return torch.where((positions >= starts[:, None])[..., None], rows, 0)

    def _checked_requests(
        self,
        slots: Indices,
        anchors: Indices,
        last_positions: Indices,
        context_start: Indices | None,
        sampling: Sequence[DraftSampling | None] | None = None,
    ) -> list[Request]:
        slots = self._checked_slots(slots)
        count, length = len(slots), self._info.max_model_len
        starts = [0] * count if context_start is None else context_start
        requests = [
            Request(*fields)
            for fields in zip(
                slots,
                whole_numbers("context_start", starts, -length, length, count),
                whole_numbers("last_positions", last_positions, -1, length - 1, count),
                whole_numbers("anchors", anchors, 0, self._config.vocab_size - 1, count),
                strict=True,
            )
        ]
        return requests if sampling is None else with_sampling(requests, sampling)

    def _checked_slots(self, slots: Indices, count: int | None = None) -> list[int]:
        return whole_numbers("slots", slots, 0, self._info.slots - 1, count)

    def _checked_lengths(self, depth: int | None, n_out: int | None) -> tuple[int, int]:
        block, first = self._config.block_size, self._config.first_draft_row
        depth = block if depth is None else whole_number("depth", depth, first + 1, MAX_DEPTH)
        return depth, depth - first if n_out is None else whole_number("n_out", n_out, 1, depth - first)

    def _checked_length(self, max_model_len: int | None) -> int:
        if max_model_len is None:
            return self._config.max_positions
        return whole_number("max_model_len", max_model_len, 1, 1 << 31)
