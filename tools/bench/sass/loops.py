"""Finds the loop that decodes weights in a kernel's SASS."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?\s*([^;]*);")
_JUMP = re.compile(r"(?:BRA\S*|CALL\.REL\S*) (.*)0x([0-9a-f]+)")


class Loop(NamedTuple):
    """What one thread does in one pass."""

    instructions: int
    weights: int
    opcodes: tuple[str, ...]  # in order

    @property
    def per_weight(self) -> float:
        return self.instructions / self.weights


class _Instruction(NamedTuple):
    opcode: str
    target: int | None  # the index of the instruction that it may jump to
    falls_through: bool


def decoding_loops(sass: str, marker: str = "IDP.4A", weights: int = 1) -> list[Loop]:
    """The innermost loops that decode, in the order of the code.

    Each `marker` instruction stands for so many `weights`. The default suits the mul1 codebook.

    A pass takes the shortest path that decodes the most weights, so work that is done only now and then,
    such as storing a finished tile, isn't counted against a kernel.
    """
    code = _parse(sass)
    spans = [(op.target, end) for end, op in enumerate(code) if op.target is not None and op.target <= end]
    loops = {
        span: loop for span in spans if (loop := _best_pass(code, *span, marker, weights)) and loop.weights
    }
    return [
        loop
        for (start, end), loop in loops.items()
        if not any(start <= first and last <= end and (first, last) != (start, end) for first, last in loops)
    ]


def _parse(sass: str) -> list[_Instruction]:
    lines = _INSTRUCTION.findall(sass)
    index_of = {int(address, 16): index for index, (address, _, _) in enumerate(lines)}
    code = []
    for _, predicate, text in lines:
        opcode, jump = text.split()[0], _JUMP.match(text)
        plain_branch = opcode == "BRA" and jump is not None and not jump[1].strip()
        leaves = not predicate and (plain_branch or opcode == "EXIT")
        code.append(_Instruction(opcode, index_of[int(jump[2], 16)] if jump else None, not leaves))
    return code


def _best_pass(code: list[_Instruction], start: int, end: int, marker: str, weights: int) -> Loop | None:
    best = {start: Loop(0, 0, ())}  # by the instruction that the path has reached
    for index in range(start, end + 1):
        if index not in best:
            continue
        op, before = code[index], best[index]
        after = Loop(
            before.instructions + 1,
            before.weights + weights * op.opcode.startswith(marker),
            (*before.opcodes, op.opcode),
        )
        if index == end:
            return after
        for following in (index + 1 if op.falls_through else None, op.target):
            if following is not None and following > index:
                rivals = (after, best.get(following, after))
                best[following] = min(rivals, key=lambda path: (-path.weights, path.instructions))
    return None
