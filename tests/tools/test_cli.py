import tomllib
from pathlib import Path

from support.commands import run


def test_the_version_is_the_projects_and_has_a_section_in_the_changelog():
    root = Path(__file__).parents[2]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout == f"dspark-drafter {version}\n"
    assert f"\n## {version}\n" in (root / "CHANGELOG.md").read_text()
