"""Check that this machine can run the settings, before anything is downloaded or compiled."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from bitsparse import needs
from speedrun import ranks
from speedrun.errors import Refusal
from speedrun.hardware.memory import GIB
from speedrun.settings import RunSettings

CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check(settings: RunSettings, local_ranks: int | None = None) -> None:
    """Refuses train_gpt's settings if something that they need is missing. A launcher says how many ranks it starts."""
    _refuse(needs.unusable_gpus())
    _check_temporary_folder()
    local_ranks, on_gpus = local_ranks or ranks.local_count(), torch.cuda.is_available()
    if on_gpus:
        uses_triton = settings.ffn_cache == "bitsparse" or settings.lean or settings.compile
        plain = "; or do without kernels: --ffn_cache dense --lean false --compile false"
        for index in range(min(local_ranks, torch.cuda.device_count())):
            _refuse(needs.old_card(index) if uses_triton else None, plain)
            _refuse(needs.card_unknown_to_torch(index))
            _refuse(needs.no_fp8(index) if settings.fp8 else None, ", or pass --fp8 false")
        _refuse(needs.no_triton() if uses_triton else None)
    elif settings.compile and not settings.lean:  # with lean, only an edit gives the compiler any work
        _require_cpu_compiler()
    _check_host_memory(settings, local_ranks, on_gpus)


def _require_cpu_compiler() -> None:
    inductors = ("clang++" if sys.platform == "darwin" else "g++",)
    _refuse(needs.no_compiler("CXX", inductors, "c++"), "; or pass --compile false")


def host_memory() -> int:
    """The machine's bytes, or the container's if it has fewer."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for limit in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no limit is written as "max"
            sizes.append(int(limit.read_text()))
    return min(sizes)


def _refuse(problem: str | None, other_cure: str = "") -> None:
    if problem:
        raise Refusal(problem + other_cure)


def _check_temporary_folder() -> None:
    try:
        tempfile.gettempdir()  # it writes a few bytes to each candidate
    except FileNotFoundError as error:
        raise Refusal(f"{error.strerror}; make room there, or name another folder in TMPDIR") from None


def _check_host_memory(settings: RunSettings, local_ranks: int, on_gpus: bool) -> None:
    """A lower bound. Every rank draws the weights on the CPU, and without a GPU it keeps their gradients there too."""
    width = settings.model_dim
    weight_bytes = 4 * 12 * settings.num_layers * width**2 + (4 + 2) * settings.vocab_size * width
    needed = local_ranks * weight_bytes if on_gpus else (2 * local_ranks + 1) * weight_bytes  # 1: optimizers' state
    if needed > (there := host_memory()):
        raise Refusal(
            f"model_dim {width} with num_layers {settings.num_layers} needs at least {needed // GIB:,} GiB of main "
            f"memory for {local_ranks} rank(s), and this machine has {there / GIB:,.1f}; lower model_dim or num_layers"
        )
