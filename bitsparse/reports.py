"""`report`: did it help my model? There is one answer for a compiled model and one for a patched one."""

from typing import Any

from torch import nn

from .compiler import models, reporting
from .patching import report as patched
from .patching.patch import patches


def report(model: nn.Module) -> dict[str, Any]:
    """Print what ran in the model's last pass with gradients, and return the same by name.

    For a compiled model that is a `PieceReport` for each kind of piece. For a patched model it is a `BlockReport` for
    each block: call it after backward, which is when checkpointing and offloading show. That waits for the device.
    """
    if patches(model):
        return patched.report(model)
    runner = models.find_runner(model)
    if runner is None:
        raise ValueError(
            f"this {type(model).__name__} is not patched or compiled: "
            "call model = bitsparse.compile(model) or bitsparse.patch(model) first"
        )
    print("\n".join(reporting.describe(runner)))
    return reporting.by_piece(runner)
