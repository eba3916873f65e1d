"""The golden drafters' cases, and their tolerances."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file

CASES = range(7)
# The prefix of each set of expected values: (KV format, depth)
VARIANTS = {"": ("none", 5), "kvq.": ("v41", 5), "kvq_v4.": ("v4", 5), "short.": ("none", 4)}


@dataclass
class Case:
    index: int
    tensors: dict

    def __getitem__(self, key):
        return self.tensors[key]

    def tolerances(self, variant="", dtype=torch.float32):
        """Absolute: (logits, confidences)."""
        if dtype == torch.bfloat16:
            return 0.3, 0.05
        if self.index >= 5:
            return 0.1, 5e-3
        return (0.05, 5e-3) if variant.startswith("kvq") else (1e-3, 1e-4)

    def check(self, ids, confidences, margins, variant="", dtype=torch.float32):
        logits, confidence = self.tolerances(variant, dtype)
        assert torch.as_tensor(ids).tolist() == self[f"{variant}ids"].tolist()
        assert_within(confidences, self[f"{variant}confidence"], confidence)
        assert_within(margins, self[f"{variant}margin"], 2 * logits)  # a difference of two logits


def assert_within(got, expected, tolerance):
    torch.testing.assert_close(torch.as_tensor(got).cpu().float(), expected, atol=tolerance, rtol=0)


def load_case(folder, index):
    prefix = f"case{index}."
    tensors = load_file(folder / "cases.safetensors")
    return Case(index, {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)})


def check_in_process(drafter, case, variant="", slot=1):
    """Runs a case from an empty window and compares ids, logits, margins and confidences. Gives the trace."""
    dtype = getattr(torch, drafter.info.dtype)
    positions = case["positions"]
    drafter.reset_slots([slot])
    drafter.insert(torch.full_like(positions, slot), positions, case["taps"])
    trace = drafter.trace([slot], case["anchor"][None], positions[-1:], depth=VARIANTS[variant][1])
    trace = {name: value[0].cpu() for name, value in trace.items()}
    case.check(trace["ids"], trace["confidences"], trace["margins"], variant, dtype)
    assert_within(trace["logits"], case[f"{variant}logits"], case.tolerances(variant, dtype)[0])
    return trace
