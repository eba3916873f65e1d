"""Installs the top-level folders under the `dspark` namespace, and builds the CPU kernels."""

from glob import glob

from setuptools import Extension, find_packages, setup

FOLDERS = ("client", "drafter", "engines", "exl3", "fused", "protocol", "server", "tools")


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob("exl3/backends/native/csrc/*.h") + glob("fused/native/csrc/*.h")),
        language="c++",
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        # No -march: the instruction set is chosen at run time. No contraction: a row's bits must not
        # depend on which of a kernel's instantiations the compiler chose to fuse.
        extra_compile_args=[
            "-std=c++17",
            "-O3",
            "-g0",
            "-ffp-contract=off",
            "-fvisibility=hidden",
            "-pthread",
        ],
        extra_link_args=["-pthread"],
    )


setup(
    package_dir={f"dspark.{folder}": folder for folder in FOLDERS},
    packages=[f"dspark.{name}" for name in find_packages() if name.split(".")[0] in FOLDERS],
    package_data={"": ["py.typed", "*.pyi"], "dspark.drafter": ["bundled/*", "recorded/*"]},
    include_package_data=False,  # keeps the C++ sources out of wheels
    ext_modules=[
        extension("dspark.exl3.backends.native._kernels", "exl3/backends/native/csrc"),
        extension("dspark.fused.native._streams", "fused/native"),
        extension("dspark.fused.native._dense", "fused/native/csrc"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
