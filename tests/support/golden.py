"""The golden drafters' cases, and their tolerances."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from dspark.drafter import Drafter

from .shared import shared_folder

CASES = range(7)
# The prefix of each set of expected values: (KV format, depth)
VARIANTS = {"": ("none", 5), "kvq.": ("v41", 5), "kvq_v4.": ("v4", 5), "short.": ("none", 4)}
SELECTOR_SETS = "dflash2", "dflash2-scaled", "dflash2-w4a16"
# Each dense set's other configs.
_DENSE = {
    "qwen3": (),
    "speculators": ("sliding.", "noncausal.", "bonus."),
    "dflash-sliding": ("noncausal.", "scaled."),
    "jetspec": (),
    "lfm2": (),
    "dflash-bias": (),
    "muse": (),
    "gemma4": (),
    "kimi-k3-mla": (),
    **dict.fromkeys(SELECTOR_SETS, ()),
}
DENSE_SETS = [(name, variant) for name, others in _DENSE.items() for variant in ("", *others)]
_FORMATS = ("w4a16", "w4a16-asym", "fp8", "fp8-block", "fp8-tensor", "nvfp4", "nvfp4-modelopt")
_PACKED = (*(f"dense-{format}" for format in _FORMATS), "borrowed-heads")
_OTHER_HEADS = ("nvfp4_ct.", "fp8.", "fp8_modelopt.")  # each in a target of its own
SETS = [
    *(("v41", variant) for variant in VARIANTS),
    ("v41-exl3", ""),
    ("v41-native", ""),
    *(("v4", variant) for variant in ("", "kvq.", "short.")),
    *DENSE_SETS,
    *((name, "") for name in _PACKED),
    *(("borrowed-heads", variant) for variant in _OTHER_HEADS),
]


def golden_set(name):
    """Two sets are part of the project. A test of any other skips where the shared folder is absent."""
    own = Path(__file__).parents[1] / "golden" / name
    return own if own.is_dir() else shared_folder() / "golden" / name


def depth_of(variant):
    return 4 if variant == "short." else None


def golden_folder(name, variant, scratch):
    """A set with a config of its own gets a folder of links, under `scratch`."""
    source = golden_set(name)
    if variant not in _DENSE.get(name, ()):
        return source
    folder = scratch / f"{name}-{variant}linked"
    folder.mkdir()
    for entry in ("model.safetensors", "cases.safetensors", "verifier"):
        (folder / entry).symlink_to(source / entry)
    (folder / "config.json").symlink_to(source / f"config.{variant}json")
    return folder


def golden_target(name, variant=""):
    """Where a set borrows from a target that its config doesn't name."""
    suffix = "-" + variant[:-1].replace("_", "-") if variant in _OTHER_HEADS else ""
    target = golden_set(name) / f"target{suffix}"
    return target if target.is_dir() else None


def load_golden(name, variant, scratch, device="cpu", dtype="float32", **options):
    kv_format = "v4" if (name, variant) == ("v4", "kvq.") else VARIANTS.get(variant, ["none"])[0]
    options.setdefault("target", golden_target(name, variant))
    return Drafter.load(golden_folder(name, variant, scratch), device, dtype, kv_format, **options)


@dataclass
class Case:
    index: int
    tensors: dict
    name: str  # of the set

    def __getitem__(self, key):
        return self.tensors[key]

    def tolerances(self, variant="", dtype=torch.float32):
        """Absolute: (logits, confidences)."""
        if self.name in _PACKED:
            return (
                (0.4, 0.02) if dtype == torch.bfloat16 else (1e-2, 1e-3) if self.index == 5 else (1e-3, 1e-4)
            )
        if dtype == torch.bfloat16:
            return 0.4 if self.name in SELECTOR_SETS else 0.3, 0.02 if self.name in _DENSE else 0.05
        if self.name in _DENSE:
            far = 1e-2 if self.name in ("qwen3", "speculators", *SELECTOR_SETS) else 2e-2
            return (far, 1e-3) if self.index == 5 else (1e-3, 1e-4)
        if self.index >= 5:
            return 0.1, 5e-3
        return (0.05, 5e-3) if variant.startswith("kvq") else (1e-3, 1e-4)

    def check(self, ids, confidences, margins, variant="", dtype=torch.float32):
        logits, confidence = self.tolerances(variant, dtype)
        assert torch.as_tensor(ids).tolist() == self[f"{variant}ids"].tolist()
        if f"{variant}confidence" in self.tensors:
            assert_within(confidences, self[f"{variant}confidence"], confidence)
        if dtype == torch.float32 or self.name not in SELECTOR_SETS:  # else the runner-up may be no candidate
            assert_within(margins, self[f"{variant}margin"], 2 * logits)  # a difference of two logits


def assert_within(got, expected, tolerance):
    torch.testing.assert_close(torch.as_tensor(got).cpu().float(), expected, atol=tolerance, rtol=0)


def load_case(folder, index):
    prefix = f"case{index}."
    tensors = load_file(folder / "cases.safetensors")
    own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    return Case(index, own, folder.name)


def check_in_process(drafter, case, variant="", slot=1):
    """Runs a case from an empty window and compares ids, logits, margins and confidences. Gives the trace."""
    dtype = getattr(torch, drafter.info.dtype)
    positions = case["positions"]
    drafter.reset_slots([slot])
    drafter.insert(torch.full_like(positions, slot), positions, case["taps"])
    trace = drafter.trace([slot], case["anchor"][None], positions[-1:], depth=depth_of(variant))
    trace = {name: value[0].cpu() for name, value in trace.items()}
    case.check(trace["ids"], trace["confidences"], trace["margins"], variant, dtype)
    got, expected = trace["logits"], case[f"{variant}logits"]
    if dtype == torch.bfloat16 and case.name in SELECTOR_SETS:  # the last candidates may differ
        assert_within(trace["margins"], -got.topk(2).values.diff()[:, 0], 1e-3)
        both = (got != -torch.inf) & (expected != -torch.inf)
        assert both.sum() >= 0.9 * expected.isfinite().sum()
        got, expected = got[both], expected[both]
    assert_within(got, expected, case.tolerances(variant, dtype)[0])
    return trace
