"""How many bits each linear gets."""

from dataclasses import dataclass

from ...drafter.checkpoint.reading import Checkpoint
from ...exl3.formats import Exl3Matrix
from ...exl3.formats.trellis import Codebook, rates

CODEBOOK: Codebook = "mul1"
AS_STORED = 16

_FIELD_OF_COMPONENT = {
    "tap projection": "tap_bits",
    "attention linears": "attention_bits",
    "wo_a": "attention_bits",
    "mlp": "mlp_bits",
    "experts": "mlp_bits",  # the shared ones
    "head": "head_bits",
}


@dataclass(frozen=True)
class Rates:
    """None stands for `bits`."""

    bits: float
    tap_bits: float | None = None
    attention_bits: float | None = None
    mlp_bits: float | None = None
    expert_bits: float | None = None
    head_bits: float | None = None

    def __post_init__(self) -> None:
        for field, rate in vars(self).items():
            if rate not in (None, AS_STORED, *rates(CODEBOOK)):
                allowed = ", ".join(f"{each:g}" for each in rates(CODEBOOK))
                raise ValueError(
                    f"--{field.replace('_', '-')} takes {allowed}, or {AS_STORED} to leave weights as they "
                    f"are stored; not {rate:g}"
                )

    def resolved(self) -> dict[str, float]:
        return {field: rate or self.bits for field, rate in vars(self).items()}

    def by_linear(self, checkpoint: Checkpoint) -> dict[str, float]:
        """The linears to quantise. The others are copied."""
        layout, resolved, chosen = checkpoint.layout, self.resolved(), {}
        routed = {expert for bank in layout.banks.values() for expert in bank.routed}
        if self.expert_bits and not routed:
            raise ValueError("this drafter has no routed experts for --expert-bits; see --mlp-bits")
        for name in layout.linears:
            field = _FIELD_OF_COMPONENT.get(layout.component_of(name), "bits")
            rate = resolved["expert_bits" if name.rpartition(".")[0] in routed else field]
            stored = checkpoint.matrix_outline(name)
            already = isinstance(stored, Exl3Matrix) and stored.bits == rate
            if not (already or rate == AS_STORED or name in layout.unquantized):
                chosen[name] = rate
        return chosen
