"""BitSparse in a model that was written without it: `patch`, `report`, `estimate` and `pack_saved`."""

import sys
import types

from .. import blocks as _blocks  # noqa: F401  (the package, before a stand-in could take its name)
from . import arena, blocks, patch

# A model that 0.1.0 pickled names these classes. Its chains are ignored, since plans are now made at each call.
_PICKLED: dict[str, dict[str, type]] = {
    "bitsparse.auto_arena": {"Arenas": arena.Arenas},
    "bitsparse.blocks": {"Block": blocks.Block, "Chain": types.SimpleNamespace},
    "bitsparse.patch": {"PatchedForward": patch.PatchedForward},
}
for _name, _classes in _PICKLED.items():
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_classes)
