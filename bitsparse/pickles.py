"""Lets the pickles of earlier releases open. They name classes by modules that have since moved."""

import sys
import types

from . import blocks  # noqa: F401  (the real package, before an empty module could take its name)
from .patching.arena import Arenas
from .patching.blocks import Block
from .patching.estimate import BlockEstimate
from .patching.patch import PatchedForward
from .storage.arena import Arena, ArenaStats

_OLD_PATHS: dict[str, dict[str, type]] = {
    "bitsparse.arena": {"Arena": Arena, "ArenaStats": ArenaStats},
    "bitsparse.auto_arena": {"Arenas": Arenas},
    # A block's chains are ignored, since plans are now made at each call.
    "bitsparse.blocks": {"Block": Block, "Chain": types.SimpleNamespace},
    "bitsparse.estimate": {"BlockEstimate": BlockEstimate},
    "bitsparse.patch": {"PatchedForward": PatchedForward},
}

for _path, _classes in _OLD_PATHS.items():
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_classes)
