"""A small V4 drafter in each form that it is published in, and beside it the same weights as plain floats."""

from dataclasses import replace

import torch

from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import V4_TINY, SyntheticWeights
from dspark.exl3.formats import matrix_tensors

from .checkpoints import write_checkpoint
from .matrices import make_input, make_matrix

V4 = replace(V4_TINY, hidden_size=256, stages=1, experts=8, top_k=6, vocab_size=128)
# The formats of: routed experts, wo_a, the head, and the other linears but the router.
FORMS = {
    "native": ("fp4", "fp8-128", "bf16", "fp8-128"),
    "exllamav3": ("k2", "k6", "k6", "k3.5"),
    "exllamav3, 16 bits": ("fp16",) * 4,
}


def twin_tensors(form):
    """exllamav3 cuts wo_a into a linear a group, and stores the router and the Markov projection in fp16."""
    weights, converted = SyntheticWeights(V4), form != "native"
    routed, grouped, head, other = FORMS[form]
    stored = {name: weights.tensor(name) for name in weights.layout.tensors}
    if converted:
        stored |= {name: stored[name].half() for name in stored if "markov_w2" in name}
    plain = dict(stored)
    for seed, (name, (inputs, outputs)) in enumerate(weights.layout.linears.items()):
        formats = {"wo_a": grouped, "head": head, "gate": "fp16" if converted else "bf16"}
        format = routed if ".experts." in name else formats.get(name.rpartition(".")[2], other)
        parts = [name]
        if converted and name.endswith("wo_a"):
            parts = [f"{name}.slice.{group}" for group in range(V4.output_groups)]
        matrices = [
            make_matrix(format, inputs, outputs // len(parts), 100 * i + seed) for i in range(len(parts))
        ]
        for part, matrix in zip(parts, matrices, strict=True):
            stored |= matrix_tensors(matrix, part)
        plain[f"{name}.weight"] = torch.cat([matrix.dequantize() for matrix in matrices])
    return stored, plain


def check_against_twin(scratch, form, backend, device="cpu"):
    def trace(tensors, name, *where):
        folder = write_checkpoint(scratch / name, tensors, V4)
        drafter = Drafter.load(folder, where[0], "float32", "none", slots=1, exl3_backend=where[1])
        drafter.insert([0] * 3, range(3), make_input(3, V4.tap_width))
        return {key: value.cpu() for key, value in drafter.trace([0], [5], [2]).items()}

    stored, plain = twin_tensors(form)
    got, expected = trace(stored, "stored", device, backend), trace(plain, "plain", "cpu", "reference")
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
