"""Runs the PTX that Triton compiles for sm_86 on CPU tensors, a block at a time with its threads in step.

It sees what the interpreter can't: inline PTX, the layouts of tensor-core operands, bf16, and the vector
accesses that alignment hints lead to. A misaligned access, or one outside every live tensor, is an error.
It knows only the instructions that our kernels use, and says nothing of races, ptxas or speed.

    with intercept_launches(emulate):
        linear(x)
"""

import gc
import itertools
import operator
import re
import struct
from bisect import bisect_right
from ctypes import c_uint8
from functools import cache

import numpy as np
import torch

from dspark.tools.compile import _bind, compile_launch

_TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "pred": np.dtype(bool),
}
_ELEMENTWISE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.fmin,
    "max": np.fmax,
    "ex2": np.exp2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(float) * b + c).astype(a.dtype),
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
}
_STATEMENT = re.compile(r"(?:@(!?)(%\w+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_programs = {}


def emulate(launch):
    arguments, specialisation, options = _bind(launch, 86)
    key = (launch.kernel, repr((specialisation, options)))
    if key not in _programs:
        compiled = compile_launch(launch, 86)
        _programs[key] = (*_parse(compiled.ptx), 32 * compiled.warps, compiled.shared_bytes)
    code, labels, threads, shared_bytes = _programs[key]
    passed = _parameters(tuple(arguments.values()), tuple(kind for kind, _ in specialisation))
    constants = {f"{launch.name}_param_{index}": _bits_of(value) for index, value in enumerate(passed)}
    grid, memory = (*launch.grid, 1, 1)[:3], _GlobalMemory(passed)
    constants |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    blocks = list(itertools.product(*map(range, grid)))
    with np.errstate(all="ignore"):
        for index in np.random.default_rng(0).permutation(len(blocks)):
            place = {f"%ctaid.{axis}": at for axis, at in zip("xyz", blocks[index], strict=True)}
            _Block(threads, constants | place, memory, shared_bytes).run(code, labels)


def _parameters(value, kind):
    if isinstance(kind, tuple):
        return [each for pair in zip(value, kind, strict=True) for each in _parameters(*pair)]
    return [] if kind == "constexpr" else [value]


def _bits_of(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value % 2**64


def _parse(ptx):
    body = re.sub(r"//.*|^\s*\.loc.*", "", ptx[ptx.index(".entry") :].partition(".section")[0], flags=re.M)
    code, labels = [], {}
    for text in body.partition("{")[2].split(";"):
        if table := re.search(r"(\S+):\s*\.branchtargets(.*)", text, re.S):
            labels[table[1]], text = re.findall(r"\$\w+", table[2]), text[: table.start()]
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", text), len(code))
        text = re.sub(r"\$\w+:", "", text).lstrip("{} \t\n")
        if text and not text.startswith("."):
            negated, predicate, opcode, rest = _STATEMENT.match(text).groups()
            operands = [re.findall(r"[^{},\s]+", o) if o[0] == "{" else o for o in _OPERAND.findall(rest)]
            code.append((predicate, bool(negated), opcode.replace("::cta", "").split("."), operands))
    return code, labels


class _GlobalMemory:
    """Tensors that a kernel reaches through a table are looked for among the live objects."""

    def __init__(self, arguments):
        self._spans = self._spans_of(arguments)

    @staticmethod
    def _spans_of(objects):
        storages = (o.untyped_storage() for o in objects if type(o) is torch.Tensor and o.is_cpu)
        return sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes()})

    def locate(self, address, size):
        """The bytes of the tensor that holds this access, and their address."""
        for _ in range(2):
            start, length = self._spans[bisect_right(self._spans, (address, 2**63)) - 1]
            if start <= address and address + size <= start + length:
                return np.frombuffer((c_uint8 * length).from_address(start), np.uint8), start
            self._spans = self._spans_of(gc.get_objects())
        raise AssertionError(f"an access of {size} bytes at {address:#x} lies outside every tensor")


@cache
def _literal(text, threads):
    text = text.removesuffix("U")
    return np.full(threads, (int(text[2:], 16) if text.startswith("0f") else int(text, 0)) % 2**64, np.uint64)


def _from_halves(words, kind):
    """uint32 [...] to fp32 [..., 2]."""
    halves = np.ascontiguousarray(words)[..., None].view(np.uint16)
    return (
        (halves.astype(np.uint32) << 16).view(np.float32)
        if kind == "bf16"
        else halves.view(np.float16).astype(np.float32)
    )


def _to_half(values, kind):
    if kind == "bf16":
        return (
            torch.from_numpy(values.astype(np.float32))
            .bfloat16()
            .view(torch.uint16)
            .numpy()
            .astype(np.uint32)
        )
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


class _Block:
    """A register is a uint64 a thread. A method named after an instruction takes its suffixes first."""

    def __init__(self, threads, constants, memory, shared_bytes):
        self.threads, self.memory, self.shared = threads, memory, np.full(shared_bytes, 0xFF, np.uint8)
        self.registers = {name: np.full(threads, value, np.uint64) for name, value in constants.items()}
        self.registers |= {
            "%tid.x": np.arange(threads, dtype=np.uint64),
            "global_smem": _literal("0", threads),
        }
        self.active = None

    def run(self, code, labels):
        at = 0
        while True:
            predicate, negated, (name, *suffixes), operands = code[at]
            at += 1
            self.active = None if predicate is None else self.read(predicate, "pred") != negated
            if self.active is not None and not self.active.any():
                continue
            if name in ("bra", "ret"):
                assert self.active is None or self.active.all(), "threads diverge"
                if name == "ret":
                    return
                at = labels[operands[0]]
            elif name == "brx":
                [index] = np.unique(self.read(operands[0], "u32"))
                at = labels[labels[operands[1]][index]]
            elif name in _ELEMENTWISE:
                self.elementwise(name, suffixes, *operands)
            elif name != "bar":
                getattr(self, name)(suffixes, *operands)

    def read(self, operand, kind):
        bits = _literal(operand, self.threads) if operand[0] in "-0123456789" else self.registers[operand]
        dtype = _TYPES[kind]
        return bits.astype(f"u{dtype.itemsize}").view(dtype) if dtype.kind == "f" else bits.astype(dtype)

    def write(self, register, values):
        bits = (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype(np.uint64)
        if self.active is not None:
            bits = np.where(self.active, bits, self.registers.get(register, np.uint64(2**64 - 1)))
        self.registers[register] = bits

    def elementwise(self, name, suffixes, target, *sources):
        kind = suffixes[-1]
        assert not {"sat", "NaN", "cc"} & {*suffixes}
        if "f16" in kind:
            kind = kind.removesuffix("x2")
            result = _ELEMENTWISE[name](
                *(_from_halves(self.read(s, "u32"), kind).astype(float) for s in sources)
            )
            return self.write(target, _to_half(result[:, 0], kind) | _to_half(result[:, 1], kind) << 16)
        values = [self.read(source, kind) for source in sources]
        if "hi" in suffixes:
            left, right = (value.astype(object) for value in values)
            return self.write(target, (left * right >> int(kind[1:])).astype(_TYPES[kind]))
        if "wide" in suffixes:
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            values = [value.astype(_TYPES[wide]) for value in values[:2]] + [
                self.read(s, wide) for s in sources[2:]
            ]
        return self.write(target, _ELEMENTWISE[name](*values))

    def mov(self, suffixes, target, source):
        kind = suffixes[-1]
        if isinstance(target, list):
            width = int(kind[1:]) // len(target)
            for index, register in enumerate(target):
                self.write(register, self.read(source, "u64") >> index * width)
        elif isinstance(source, list):
            width = int(kind[1:]) // len(source)
            # LLVM leaves undefined a half that it won't use. As NaN, it shows if that is wrong.
            source = ["-1" if s[0] == "%" and s not in self.registers else s for s in source]
            self.write(
                target,
                sum(self.read(s, f"u{width}").astype(np.uint64) << i * width for i, s in enumerate(source)),
            )
        else:
            self.write(target, self.read(source, kind))

    def cvt(self, suffixes, target, *sources):
        *rounding, to, kind = suffixes
        if kind in ("f16", "bf16"):
            values = [_from_halves(self.read(source, "u32"), kind)[:, 0] for source in sources]
        else:
            values = [self.read(source, kind) for source in sources]
        for mode in {*rounding} - {"rn", "ftz"}:
            values = [{"rmi": np.floor, "rzi": np.trunc}[mode](value) for value in values]
        if "f16" in to:
            halves = [_to_half(value, to.removesuffix("x2")) for value in reversed(values)]
            self.write(target, sum(half << 16 * index for index, half in enumerate(halves)))
        else:
            self.write(target, values[0].astype(_TYPES[to]))

    def setp(self, suffixes, target, left, right):
        relation, kind = suffixes
        a, b = self.read(left, kind), self.read(right, kind)
        unordered = (a != a) | (b != b)
        result = True if relation == "num" else getattr(operator, relation[:2])(a, b)
        self.write(target, result | unordered if relation.endswith("u") else result & ~unordered)

    def selp(self, _, target, chosen, otherwise, predicate):
        self.write(
            target,
            np.where(self.read(predicate, "pred"), self.read(chosen, "u64"), self.read(otherwise, "u64")),
        )

    def shl(self, suffixes, target, value, amount):
        self.write(target, self.read(value, suffixes[0]).astype(np.uint64) << self.read(amount, "u32"))

    def shr(self, suffixes, target, value, amount):
        value = self.read(value, suffixes[0])
        self.write(target, value >> np.minimum(self.read(amount, "u32"), 64).astype(value.dtype))

    def shf(self, suffixes, target, low, high, amount):
        assert suffixes[1] == "wrap"
        pair = self.read(high, "u32").astype(np.uint64) << 32 | self.read(low, "u32")
        amount = self.read(amount, "u32") & 31
        self.write(target, pair >> amount if suffixes[0] == "r" else pair << amount >> 32)

    def bfe(self, suffixes, target, value, start, length):
        value, start, length = self.read(value, suffixes[0]), int(start), int(length)
        width = 8 * value.itemsize
        self.write(target, value << width - start - length >> width - length)

    def popc(self, suffixes, target, value):
        bits = self.read(value, suffixes[0])[:, None].view(np.uint8)
        self.write(target, np.unpackbits(bits, axis=1).sum(1))

    def lop3(self, _, target, *sources):
        *inputs, table = sources
        a, b, c = (self.read(source, "u32") for source in inputs)
        minterms = (x & y & z for x in (~a, a) for y in (~b, b) for z in (~c, c))
        self.write(target, sum(term for row, term in enumerate(minterms) if int(table, 0) >> row & 1))

    def prmt(self, _, target, low, high, selector):
        pair = self.read(high, "u32").astype(np.uint64) << 32 | self.read(low, "u32")
        result = 0
        for index in range(4):
            choice = self.read(selector, "u64") >> 4 * index
            byte = pair >> 8 * (choice & 7) & 255
            result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * index
        self.write(target, result)

    def dp4a(self, suffixes, target, left, right, addend):
        assert suffixes == ["u32", "u32"]
        a, b = self.read(left, "u32"), self.read(right, "u32")
        self.write(
            target, self.read(addend, "u32") + sum((a >> s & 255) * (b >> s & 255) for s in (0, 8, 16, 24))
        )

    def shfl(self, suffixes, target, value, lane, clamp, _):
        assert int(clamp, 0) == (0 if suffixes[1] == "up" else 31)
        thread, lane = np.arange(self.threads), self.read(lane, "s64") & 31
        below = np.where(thread % 32 >= lane, thread - lane, thread)
        source = {"bfly": thread ^ lane, "idx": thread & ~31 | lane, "up": below}[suffixes[1]]
        self.write(target, self.read(value, "u32")[source])

    def redux(self, suffixes, target, value, members):
        assert (self.read(members, "s32") == -1).all()
        reduce = {"add": np.sum, "max": np.max, "min": np.min}[suffixes[1]]
        self.write(target, reduce(self.read(value, suffixes[2]).reshape(-1, 32), axis=1).repeat(32))

    def mma(self, suffixes, target, a, b, c):
        a, b = (np.stack([self.read(register, "u32") for register in side]) for side in (a, b))
        kind, depth = {"m16n8k16": ("f32", 16), "m16n8k32": ("s32", 32)}[suffixes[2]]
        assert suffixes[-2] in ("f16", "bf16", "s8")
        a, b = (side.view(np.int8) if kind == "s32" else _from_halves(side, suffixes[-2]) for side in (a, b))
        # A warp's lanes are 8 rows of A (columns of B) by 4 words along k; the registers tile them.
        a = a.reshape(2, 2, -1, 8, depth // 2).transpose(2, 1, 3, 0, 4).reshape(-1, 16, depth)
        b = b.reshape(2, -1, 8, depth // 2).transpose(1, 0, 3, 2).reshape(-1, depth, 8)
        product = (a[..., None].astype(float) * b[:, None]).sum(2)
        product = product.reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        sums = product + [self.read(register, kind) for register in c]
        for register, values in zip(target, sums, strict=True):
            self.write(register, values.astype(_TYPES[kind]))

    def _access(self, space, operand, size, active):
        """Yields (threads, bytes, indices [threads, size]) for each tensor that the access touches."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        addresses = self.read(base, "s32" if space == "shared" else "s64").astype(np.int64) + int(offset or 0)
        threads = np.arange(self.threads) if active is None else np.flatnonzero(active)
        assert not (addresses[threads] % size).any(), f"a misaligned access of {size} bytes"
        while len(threads):
            data, start = (
                (self.shared, 0) if space == "shared" else self.memory.locate(addresses[threads[0]], size)
            )
            offsets = addresses[threads] - start
            inside = (offsets >= 0) & (offsets + size <= len(data))
            assert inside[0], "an access outside shared memory"
            yield threads[inside], data, offsets[inside, None] + np.arange(size)
            threads = threads[~inside]

    def _load(self, space, operand, size, active):
        loaded = np.zeros((self.threads, size), np.uint8)
        for threads, data, indices in self._access(space, operand, size, active):
            loaded[threads] = data[indices]
        return loaded

    def _store(self, space, operand, values):
        for threads, data, indices in self._access(space, operand, values.shape[1], self.active):
            data[indices] = values[threads]

    def ld(self, suffixes, target, address):
        if suffixes[0] == "param":
            return self.write(target, self.read(address.strip("[]"), suffixes[-1]))
        targets, dtype = target if isinstance(target, list) else [target], _TYPES[suffixes[-1]]
        loaded = self._load(suffixes[0], address, len(targets) * dtype.itemsize, self.active).view(dtype)
        for register, values in zip(targets, loaded.T, strict=True):
            self.write(register, values.copy())
        return None

    def st(self, suffixes, address, source):
        values = [self.read(s, suffixes[-1]) for s in (source if isinstance(source, list) else [source])]
        self._store(suffixes[0], address, np.stack(values, axis=1).view(np.uint8))

    def atom(self, suffixes, target, address, addend):
        assert suffixes[-2:] == ["add", "u32"]
        counters = self.read(address.strip("[] ").partition("+")[0].strip(), "u64")[self.active]
        assert len({*counters}) == len(counters), "threads of one block share a counter"
        old = self._load("global", address, 4, self.active).view(np.uint32)
        self._store("global", address, (old + self.read(addend, "u32")[:, None]).view(np.uint8))
        self.write(target, old[:, 0])

    def cp(self, suffixes, *operands):
        if suffixes[1] in ("ca", "cg"):  # it completes at once, so the waits have nothing to do
            target, source, size, *filled = operands
            wanted = self.read(filled[0] if filled else size, "u32") > 0
            wanted &= True if self.active is None else self.active
            self._store("shared", target, self._load("global", source, int(size, 0), wanted))

    def ldmatrix(self, suffixes, targets, address):
        supplies = np.arange(self.threads) % 32 < 8 * len(targets)
        rows = self._load("shared", address, 16, supplies).view(np.uint16).reshape(-1, 4, 8, 8)
        rows = np.ascontiguousarray(rows.swapaxes(2, 3) if "trans" in suffixes else rows).view(np.uint32)
        for index, register in enumerate(targets):
            self.write(register, rows[:, index].flatten())
