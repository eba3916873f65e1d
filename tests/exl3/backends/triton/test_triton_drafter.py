"""The whole drafter as a card would get it: every kernel compiled for sm_86, then run on the emulator."""

import pytest

pytest.importorskip("triton")

from dspark.drafter import Drafter
from dspark.exl3 import selection
from dspark.exl3.launch import intercept_launches
from support.golden import CASES, VARIANTS, check_in_process, golden_set, load_case
from support.ptx_emulator import emulate

PACKED = ("dense-w4a16-asym", "dense-fp8-block", "dense-nvfp4-modelopt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "index"),
    [
        *(("v41-exl3", index) for index in CASES),
        ("v41-native", 3),
        ("v4", 3),
        *((name, 3) for name in PACKED),
    ],
)
def test_compiled_kernels_match_the_golden_drafter(monkeypatch, name, index):
    monkeypatch.setattr(selection, "_check_device", lambda choice, device: None)
    folder = golden_set(name)
    with intercept_launches(emulate):
        drafter = Drafter.load(folder, "cpu", "bfloat16", VARIANTS[""][0], slots=2, exl3_backend="triton")
        check_in_process(drafter, load_case(folder, index), "")
