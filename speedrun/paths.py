"""Paths as users write them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """With ~ expanded, which a shell leaves alone in quotes and after =. Path.expanduser fails on ~notes.txt."""
    return Path(os.path.expanduser(text))
