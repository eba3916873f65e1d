"""Counts the bytes that recorded launches read, from their grids, tiles and tensors.

Arguments are recognised by name, so a new kernel that takes the usual ones is counted like the others. Any
other argument counts whole, once, and is reported if it is a large resident one.
"""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton import cdiv
from triton.runtime.jit import JITFunction

from ...drafter.checks.recorder import Recording, TorchOp
from ...exl3.backends.triton.kinds import run_words
from ...exl3.backends.triton.table import Entry, Table, blocks, weights_of
from ...exl3.formats.trellis import padded
from ...exl3.launch import Launch
from ...fused.triton.numerics import TILE
from ...fused.types import CANDIDATES

# The shares of tokens that pass the Markov screen: the bundled drafter's means, on real text.
GREEDY_SURVIVORS, SAMPLED_SURVIVORS = 0.0012, 0.025
_LARGE_BYTES = 1 << 20


class Bytes(NamedTuple):
    read: float  # each byte once in a launch: what memory delivers, if no cache outlasts a launch
    loaded: float  # each byte once in a program: what the L2 cache must deliver


@dataclass
class Traffic:
    by_kernel: dict[str, Bytes] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)  # "kernel(argument)", where no rule applied

    @property
    def total(self) -> Bytes:
        return Bytes(*map(sum, zip(*self.by_kernel.values(), strict=True)))

    def add(self, name: str, amount: Bytes) -> None:
        before = self.by_kernel.get(name, Bytes(0, 0))
        self.by_kernel[name] = Bytes(before.read + amount.read, before.loaded + amount.loaded)


def distinct_experts(experts: int, top_k: int, rows: int) -> float:
    """How many are expected, if each row chooses independently and evenly."""
    return experts * (1 - (1 - top_k / experts) ** rows)


def count_traffic(recording: Recording, again: Recording, batch: int, top_k: int) -> Traffic:
    """Takes two recordings of one step: the tensors that they share are resident, and the rest temporary."""
    resident = {_storage(tensor) for item in again.work for tensor in _tensors(item)}
    # A launch shows only a table's entries, which have no values on the meta device.
    tables = {id(each.entries): each for each in gc.get_objects() if type(each) is Table}
    traffic, filled = Traffic(), set(resident)
    for item in recording.work:
        if isinstance(item, TorchOp):
            size = sum(tensor.nbytes for tensor in _tensors(item) if _storage(tensor) in filled)
            traffic.add(f"torch.{item.name}", Bytes(size, size))
            filled.update(_storage(result) for result in item.results if isinstance(result, Tensor))
            continue
        kernel = _Kernel(item, batch, top_k, tables, traffic.guessed)
        for name, tensor in kernel.tensors():
            # The first launch that gets a temporary writes it. A product reads its partial sums back.
            is_input = _storage(tensor) in filled and name != "out" and not name.startswith("inner_")
            if is_input or (name == "partials" and "out" in kernel.args):
                if (amount := kernel.bytes_of(name, tensor)) is None:
                    amount = Bytes(tensor.nbytes, tensor.nbytes)
                    if tensor.nbytes >= _LARGE_BYTES and _storage(tensor) in resident:
                        traffic.guessed.add(f"{item.name}({name})")
                traffic.add(item.name, amount)
        filled.update(map(_storage, _tensors(item)))
    return traffic


class _Kernel:
    def __init__(
        self, launch: Launch, batch: int, top_k: int, tables: dict[int, Table], guessed: set[str]
    ) -> None:
        self.args: dict[str, Any] = (
            dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.kwargs
        )
        self._name, self._grid = launch.name, (*(launch.grid or ()), 1, 1)[:3]
        self._batch, self._top_k, self._guessed = batch, top_k, guessed
        found = [tables[id(tensor)] for _, tensor in self.tensors() if id(tensor) in tables]
        self._table = found[0] if found and _calls(launch.kernel, weights_of) else None

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.args.items():
            yield from ((name, leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor))

    def bytes_of(self, name: str, tensor: Tensor) -> Bytes | None:
        """None if there is no rule for this argument."""
        if self._table and tensor is self._table.entries:
            return self._experts(self._table) if "groups" in self.args else self._weights(self._table)
        if self._table and name in ("x", "activations", "scales"):
            return Bytes(tensor.nbytes, self._input_loads(self._table, name, tensor))
        if "stagings" in self.args and name != "stagings" and not self.args.get("CARRY"):  # by each share
            return Bytes(tensor.nbytes, tensor.nbytes * self._grid[1])
        if name == "ring":
            return self._context_rows(tensor)
        if name == "table" and ("PAGE_ROWS" in self.args or "owners" in self.args):  # a store only writes it
            size = self._batch * tensor[0].nbytes * ("PAGE_ROWS" in self.args)
            return Bytes(size, size * self._grid[0])
        if name == "queries":  # by each span of the context, or each share of the channels
            return Bytes(tensor.nbytes, tensor.nbytes * self._grid[1])
        if name == "fn":  # by each tile of rows
            return Bytes(tensor.nbytes, tensor.nbytes * self._grid[0])
        return self._selector(name, tensor) if "COUNT" in self.args else self._markov(name, tensor)

    def _weights(self, table: Table) -> Bytes:
        """Each group of rows loads them all."""
        widest, width = max(row.out_features for row in table.rows), self._width()
        groups, rest = divmod(self._grid[0], cdiv(widest, width))
        if rest or groups != cdiv(self.args["rows"], 8 * self.args.get("TILES", 1)):
            self._guessed.add(f"{self._name}(table)")
            groups = cdiv(self.args["rows"], 8)
        covered = (cdiv(row.out_features, width) * width / padded(row.out_features) for row in table.rows)
        size = sum(
            stored * min(share, 1) for stored, share in zip(_matrix_bytes(table), covered, strict=True)
        )
        return Bytes(size, groups * size)

    def _experts(self, table: Table) -> Bytes:
        """The shared expert takes every row, and the routed ones in use take equal shares."""
        sizes, first = _matrix_bytes(table), 0 if self.args["matrices"] == 2 else 2
        per_expert = [sum(sizes[at : at + self.args["matrices"]]) for at in range(first, len(sizes), 3)]
        shared, routed = per_expert[0], sum(per_expert[1:]) / len(per_expert[1:])
        rows, group = self.args["lines"] // (self._top_k + 1), 8 * self.args["TILES"]
        used = distinct_experts(len(per_expert) - 1, self._top_k, rows)
        routed_groups = math.ceil(rows * self._top_k / used / group)
        return Bytes(shared + used * routed, shared * cdiv(rows, group) + used * routed * routed_groups)

    def _input_loads(self, table: Table, name: str, tensor: Tensor) -> float:
        """Each run of a matrix's outputs loads that matrix's inputs."""
        if "groups" in self.args:
            return tensor.nbytes * self._grid[0]
        runs = sum(cdiv(row.out_features, self._width()) for row in table.rows)
        side_by_side = len({row.in_start for row in table.rows}) if name == "x" else len(table.rows)
        return tensor.nbytes / side_by_side * runs

    def _width(self) -> int:
        return self.args.get("WIDTH", 128)

    def _context_rows(self, ring: Tensor) -> Bytes:
        if "lasts" not in self.args:  # it stores rows
            return Bytes(0, 0)
        rows = self.args.get("reach", ring.shape[1])
        if self.args.get("table") is not None:  # its last entry is only for a window that starts mid-page
            rows = min(rows, self.args["window"] - ring.shape[1])
        size = self._batch * rows * ring[0, 0].nbytes
        if "KV_HEADS" in self.args:  # a head's rows, by each tile of its queries
            return Bytes(size, size * self._grid[0] / self.args["KV_HEADS"])
        return Bytes(
            size, size * self._grid[0] * (self._grid[1] + 1)
        )  # as keys by each sharer, then as values

    def _selector(self, name: str, tensor: Tensor) -> Bytes | None:
        """After its first launch, which reads all the logits, a row needs only its candidates."""
        rows, size = len(self.args["lists"]), None
        if name == "base":
            size = min(rows * self.args["COUNT"] * self.args["RUN"] * tensor.itemsize, tensor.nbytes)
        elif name in ("predecessors", "successors"):
            size = rows * tensor[0].nbytes * (self.args["TOP_K"] if name == "successors" else 1)
        return None if size is None else Bytes(size, size)

    def _markov(self, name: str, tensor: Tensor) -> Bytes | None:
        """These kernels' grids are (tiles of requests, shares of the vocabulary)."""
        tiles, shares = self._grid[:2]
        screens = self.args.get("codes") is not None
        survivors = 1.0
        if self.args.get("ceilings") is not None and not screens:
            survivors = GREEDY_SURVIVORS if self.args["drawn"] is None else SAMPLED_SURVIVORS
        if name in ("lists", "leaders") and "seeds" not in self.args:  # only a draw reads them
            return Bytes(0, 0)
        if name == "lists":  # as many as there are candidates
            size = tensor[:, :CANDIDATES].nbytes
            return Bytes(size, size)
        if name in ("embedding", "target_ids"):  # looked up, once a request
            size = self._batch * tensor[0].nbytes
            return Bytes(size, size * shares)
        if name == "projection" and screens:  # each program's likeliest token
            size = min(self._batch * shares * tensor[0].nbytes, tensor.nbytes)
            return Bytes(size, size)
        in_batch, in_tile = (1 - (1 - survivors) ** n for n in (self._batch, min(self._batch, TILE.value)))
        if name == "projection":
            return Bytes(in_batch * tensor.nbytes, tiles * in_tile * tensor.nbytes)
        if name in ("codes", "scales", "errors") and screens:
            return Bytes(tensor.nbytes, tensor.nbytes * tiles)
        if name == "base" and "n_out" in self.args:  # one position's logits
            size = tensor.nbytes / self.args["n_out"] * in_tile
            return Bytes(size, size)
        if name in ("tops", "picks") and "position" in self.args:  # the last position's, by every program
            size = tensor.nbytes / self.args["n_out"] * (self.args["position"] > 0)
            size *= self.args["drawn"] is None
            return Bytes(size, size * shares)
        return None


def _matrix_bytes(table: Table) -> list[float]:
    """The table's bytes, shared out by its matrices' sizes and rates."""

    def bits(row: Entry) -> float:
        return row.in_blocks * blocks(row.out_features) * run_words(row.format) / 2

    total = sum(map(bits, table.rows))
    return [table.nbytes * bits(row) / total for row in table.rows]


@cache
def _calls(kernel: JITFunction, callee: JITFunction) -> bool:
    named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
    inner = [each for each in named if isinstance(each, JITFunction) and each is not kernel]
    return any(each is callee or _calls(each, callee) for each in inner)


def _tensors(item: Launch | TorchOp) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((item.args, item.kwargs)) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
