"""What a log needs so that its run can be repeated: source, settings, versions and hardware."""

import importlib.metadata
import os
import platform

import torch

from speedrun import ranks
from speedrun.hardware.memory import GIB
from speedrun.logs.logfile import RULE, digests
from speedrun.snapshot import Source


def listing(source: Source) -> str:
    return "\n".join(f"{RULE} {name}\n{text}" for name, text in source.items()) + RULE


def triton_version() -> str:
    return next((found.version for found in importlib.metadata.distributions(name="triton")), "absent")


def versions() -> str:
    triton = triton_version()
    return f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton}"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        chip = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / GIB:.1f} GiB)"
    else:
        chip = f"CPU ({platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} threads)"
    return f"{ranks.count()} x {chip}, {torch.distributed.get_backend()}, {platform.platform()}"


def facts(source: Source, device: torch.device) -> dict[str, object]:
    """For the record of a start: see logfile.Start."""
    return {
        "versions": versions(),
        "torch_version": str(torch.__version__),
        "hardware": hardware(device),
        "ranks": ranks.count(),
        "cpu_threads": torch.get_num_threads() if device.type == "cpu" else None,
        "source_digests": digests(source),
    }
