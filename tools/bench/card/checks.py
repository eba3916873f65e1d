"""The parts that say what the machine is, and whether our kernels are right on it."""

import platform
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

import torch

from ....drafter import Drafter, SelfCheckError
from ....drafter.checkpoint.reading import Checkpoint
from ....drafter.checks.real_text import RealText, compare_drafts, draft_passage
from ....drafter.checks.synthetic import named_weights
from ....exl3.launch import Launch
from ...diagnosis import CARD_BATCH_SIZES, diagnose, probe_weights
from ...machine import card_details, chosen_device, hardware_name, package_versions
from ..clock import read_bandwidth
from .drafters import capture_rounds, captured_drafter, our_backend, use_device
from .plan import Form, Row, SkippedError

_COMPARED_EVERY = 4  # anchors: the CPU's reference takes a tenth of a second for each


def machine(device_name: str, form: Form) -> Iterator[Row]:
    device = chosen_device(device_name or None)
    versions = package_versions() | {"python": platform.python_version(), "cuda": torch.version.cuda}
    yield {
        "device": str(device),
        "hardware": hardware_name(device),
        "host_processor": hardware_name(torch.device("cpu")),
        "versions": versions,
    }
    if device.type == "cuda":
        yield card_details(device)
    yield {"read_bytes_per_s": read_bandwidth(use_device(str(device)))}


def compile_kernels(device_name: str, form: Form) -> Iterator[Row]:
    """Fills Triton's cache from several cores. The other parts would compile one kernel at a time."""
    device = torch.device(device_name)
    if device.type != "cuda":
        raise SkippedError("a CPU has no kernels to compile")
    from ...compile import compile_launches

    major, minor = torch.cuda.get_device_capability(device)
    for compiled in compile_launches(later_launches(form), 10 * major + minor):
        yield compiled.usage


def later_launches(form: Form) -> Iterator[Launch]:
    """Those of the other parts' drafters, in the order in which they are needed."""
    from ..full_size import outline_drafter, record_step

    with RealText.read().stand_in_target() as target:
        for weights, batch_sizes in chain(
            ((weights, CARD_BATCH_SIZES) for weights in probe_weights(torch.device("cuda"), meta=True)),
            [(Checkpoint("demo", target=target), (1,))],
            ((named_weights(name, meta=True), form.batch_sizes) for name in form.drafters.values()),
        ):
            drafter = outline_drafter(weights, slots=max(batch_sizes))
            capture_rounds(drafter, batch_sizes)
            for key in drafter.probe.runner.keys:
                if key.insert_rows:  # a draft alone has the same launches
                    yield from record_step(drafter, key).launches


def doctor(device_name: str, form: Form) -> Iterator[Row]:
    device, failed = use_device(device_name), []
    if our_backend(device) == "reference":
        raise SkippedError("the CPU kernels are not built")
    for weights in probe_weights(device):
        for finding in diagnose([weights], device, None, our_backend(device)):
            yield asdict(finding)
            if not finding.passed:
                failed.append(f"{finding.family} {finding.name}")
    if failed:
        raise SelfCheckError(f"{len(failed)} checks failed, the first being {failed[0]}")


def real_text(device_name: str, form: Form) -> Iterator[Row]:
    """The bundled drafter as this device serves it, against float32 in plain torch on the CPU."""
    device, text, failed = use_device(device_name), RealText.read(), 0
    with text.stand_in_target() as target:
        reference = Drafter.load("demo", "cpu", "float32", slots=1, target=target, exl3_backend="reference")
        drafter = captured_drafter(Checkpoint("demo", target=target), device, (1,))
    for number, passage in enumerate(text.passages, 1):
        positions = passage.anchor_positions[: form.anchors]
        drafts = draft_passage(drafter, passage, positions).ids.tolist()
        accepted = list(map(passage.accepted, positions, drafts))
        rounds = tokens = 0
        while tokens < len(positions):  # decoding passes over the anchors that it accepted as drafts
            rounds, tokens = rounds + 1, tokens + 1 + accepted[tokens]
        compared = positions[::_COMPARED_EVERY]
        agreement = compare_drafts(*(draft_passage(each, passage, compared) for each in (drafter, reference)))
        failed += not agreement.passed
        yield {
            "passage": number,
            "backend": drafter.info.backend,
            "decoded_rounds": rounds,
            "accepted_length": tokens / rounds,
            **asdict(agreement),
            "passed": agreement.passed,
        }
    if failed:
        raise SelfCheckError(f"the drafts of {failed} passages differ from the reference's beyond near ties")
