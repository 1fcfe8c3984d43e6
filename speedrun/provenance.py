"""What a log needs so that its run can be repeated: source, settings, versions, hardware and kernels."""

import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

import bitsparse
from speedrun import ranks
from speedrun.memory import GIB


def source(script: Path) -> str:
    """The training script, then every file of both packages."""
    files = {script.name: script}
    for package in (Path(__file__).parent, Path(bitsparse.__file__).parent):
        files |= {str(path.relative_to(package.parent)): path for path in sorted(package.rglob("*.py"))}
    return (
        "\n".join(f"{'=' * 20} {name}\n{path.read_text(encoding='utf-8')}" for name, path in files.items()) + "=" * 20
    )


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


def kernels(settings: dict[str, Any], rows: int, device: torch.device) -> str:
    ffn, width = "compiled PyTorch" if settings["compile"] else "PyTorch", settings["model_dim"]
    rest = ffn
    if settings["ffn_cache"] == "bitsparse":
        ffn = bitsparse.ops.kernel_path(rows * settings["seq_len"], width, 4 * width, torch.bfloat16, device)
    if settings["lean"]:
        rest = "lean, Triton" if device.type == "cuda" else "lean, PyTorch"
    return f"feed-forward: {settings['ffn_cache']}, {ffn}; norms, rotary and head: {rest}"


def describe(settings: dict[str, Any], rows: int, device: torch.device) -> list[str]:
    return [
        f"settings: {json.dumps(settings)}",
        f"versions: {versions()}",
        f"hardware: {hardware(device)}",
        f"kernels: {kernels(settings, rows, device)}",
        f"microbatch: {rows} rows of {settings['seq_len']} tokens",
    ]
