"""Check that this machine can run the settings, before anything is downloaded or compiled."""

import sys
import tempfile
from typing import Any

import torch

from bitsparse import needs
from speedrun import ranks
from speedrun.errors import Refusal


def check(settings: Any, local_ranks: int | None = None) -> None:
    """Refuses train_gpt's settings if something that they need is missing. A launcher says how many ranks it starts."""
    _refuse(needs.unusable_gpus())
    _check_temporary_folder()
    if torch.cuda.is_available():
        uses_triton = settings.ffn_cache == "bitsparse" or settings.lean or settings.compile
        plain = "; or do without kernels: --ffn_cache dense --lean false --compile false"
        for index in range(min(local_ranks or ranks.local_count(), torch.cuda.device_count())):
            _refuse(needs.old_card(index) if uses_triton else None, plain)
            _refuse(needs.card_unknown_to_torch(index))
        _refuse(needs.no_triton() if uses_triton else None)
    elif settings.compile:
        inductors = ("clang++" if sys.platform == "darwin" else "g++",)
        _refuse(needs.no_compiler("CXX", inductors, "c++"), "; or pass --compile false")


def _refuse(problem: str | None, other_cure: str = "") -> None:
    if problem:
        raise Refusal(problem + other_cure)


def _check_temporary_folder() -> None:
    try:
        tempfile.gettempdir()  # it writes a few bytes to each candidate
    except FileNotFoundError as error:
        raise Refusal(f"{error.strerror}; make room there, or name another folder in TMPDIR") from None
