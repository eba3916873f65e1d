"""Packs the engine's side from the checkout above, with the main project's version and bounds."""

import tomllib
from pathlib import Path

from setuptools import find_packages, setup

FOLDERS = ("client", "engines", "protocol")
# An engine brings its own torch and transformers.
NEEDS = ("msgpack", "msgspec", "numpy", "prometheus-client", "pyzmq")

main = tomllib.loads(Path("../pyproject.toml").read_text(encoding="utf-8"))["project"]
setup(
    version=main["version"],
    python_requires=main["requires-python"],
    install_requires=[each for each in main["dependencies"] if each.partition(">")[0] in NEEDS],
    entry_points={
        group: [f"{name} = {target}" for name, target in points.items()]
        for group, points in main["entry-points"].items()
    },
    package_dir={f"dspark.{folder}": f"../{folder}" for folder in FOLDERS},
    packages=[f"dspark.{name}" for name in find_packages("..") if name.split(".")[0] in FOLDERS],
    package_data={"": ["py.typed"]},
    include_package_data=False,
)
