"""The drafter shares records with the wire, but none of its libraries."""

import subprocess
import sys


def test_the_drafter_imports_without_the_wires_libraries():
    code = "import sys; sys.modules.update(zmq=None, msgpack=None, msgspec=None); import dspark.drafter"
    subprocess.run([sys.executable, "-P", "-c", code], check=True, timeout=300)
