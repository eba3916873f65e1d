"""Names the hardware and software that a measurement or a check ran on."""

import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from ..drafter.arguments import usable_device


def chosen_device(name: str | None) -> torch.device:
    return usable_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return f"{model or platform.machine()}, {torch.get_num_threads()} threads"


def card_details(device: torch.device) -> dict[str, int | str | None]:
    from torch.utils.collect_env import get_nvidia_driver_version, run

    free, total = torch.cuda.mem_get_info(device)
    return {
        "driver": get_nvidia_driver_version(run),
        "multiprocessors": torch.cuda.get_device_properties(device).multi_processor_count,
        "memory_bytes": total,
        "free_bytes": free,
    }


def package_versions() -> dict[str, str | None]:
    def installed(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    return {package: installed(package) for package in ("dspark-drafter", "torch", "triton", "exllamav3")}
