"""`dspark bench sass`."""

import json

import pytest
from typer.testing import CliRunner

from dspark.tools.bench.sass.loops import decoding_loops
from dspark.tools.cli import app


def listing(*instructions):
    return "\n".join(
        f"  /*{16 * index:04x}*/   {text} ;  /* 0x0 */" for index, text in enumerate(instructions)
    )


def test_a_pass_decodes_all_it_can_and_skips_occasional_work():
    sass = listing(
        "MOV R0, RZ",  # the outer loop's start
        "IDP.4A.U8.U8 R1, R1, R2, R3",
        "@P0 BRA 0x40",
        "IDP.4A.U8.U8 R1, R1, R2, R3",
        "@!P1 BRA 0x70",
        "STG.E [R4.64], R1",
        "STG.E [R6.64], R1",
        "@P2 BRA 0x10",
        "@P3 BRA 0x0",
        "EXIT",
        "BRA 0xa0",
    )
    [loop] = decoding_loops(sass)
    assert (loop.instructions, loop.weights, loop.per_weight) == (5, 2, 2.5)
    assert "STG.E" not in loop.opcodes


def test_an_unconditional_branch_is_followed():
    [loop] = decoding_loops(listing("IDP.4A R1, R1", "BRA 0x30", "IDP.4A R1, R1", "@P0 BRA 0x0"))
    assert (loop.instructions, loop.weights) == (3, 1)


@pytest.mark.slow
def test_the_command_compares_or_says_why_not(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    results = json.loads(CliRunner().invoke(app, ["bench", "sass", "--json"]).stdout)
    ours = {loop["bits"]: loop["per_weight"] for loop in results["loops"] if loop["source"] == "dspark"}
    assert list(ours) == [2, 5, 6]
    assert ours[2] <= 8
    assert (len(results["loops"]) == len(ours)) == bool(results["exllamav3_missing"])

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("dspark.tools.bench.sass.kernels.shutil.which", lambda *_, **__: None)
    assert "exllamav3 is left out" in CliRunner().invoke(app, ["bench", "sass"]).stdout
