"""Installs the top-level folders under the `dspark` namespace."""

from setuptools import find_packages, setup

FOLDERS = ("client", "drafter", "engines", "exl3", "fused", "server", "tools")

setup(
    package_dir={f"dspark.{folder}": folder for folder in FOLDERS},
    packages=[f"dspark.{name}" for name in find_packages() if name.split(".")[0] in FOLDERS],
    package_data={"": ["py.typed"], "dspark.drafter": ["bundled/*"]},
)
