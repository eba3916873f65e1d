"""Files that the first release wrote read the same. The keys here guard nothing."""

from pathlib import Path

from dspark.protocol.keys import read_client_keys, read_key_pair, read_public_keys
from dspark.server.calibration import Calibration, read_calibration

FILES = Path(__file__).parent / "files"
SERVER = b"{UgG1?<#c9}=HRmH=T+!rl&VL4GqL6+4n#TD$yes", b"OX>>hUL!>IfES0OFn/i66xF?[>h07S8EDvwr%k59"
ENGINE = b"Gd(IBxCLSM1v-EX&>1vv3yL]0gq?oze+cjTj9*i&", b"ssV+9.dnhdavI{IezwiD8?G0mSA}ZJr1?0$l5c$I"


def test_keys(tmp_path):
    assert read_key_pair(FILES / "server.key_secret") == SERVER
    assert read_client_keys(FILES / "server.key", FILES / "engine.key_secret") == [(SERVER[0], ENGINE)]
    (tmp_path / "joined").write_bytes(b"".join(path.read_bytes() for path in sorted(FILES.glob("*.key"))))
    assert read_public_keys(tmp_path / "joined") == read_public_keys(FILES) == [ENGINE[0], SERVER[0]]


def test_a_calibration():
    expected = Calibration("f00d", (1.0471285480508996, 0.05, 20.0), (-0.3125, 1e-05, 10.0))
    assert read_calibration(FILES / "calibration.json") == expected
