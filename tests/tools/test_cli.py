import subprocess
import sys
import tomllib
from pathlib import Path

from support.commands import run


def test_the_version_is_the_projects_and_has_a_section_in_the_changelog():
    root = Path(__file__).parents[2]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout == f"dspark-drafter {version}\n"
    assert f"\n## {version}\n" in (root / "CHANGELOG.md").read_text()


def test_the_command_line_loads_without_the_packages_that_only_some_commands_need():
    blocked = ["zmq", "msgspec", "msgpack", "prometheus_client", "torch", "transformers", "matplotlib"]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import dspark.tools.cli"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
