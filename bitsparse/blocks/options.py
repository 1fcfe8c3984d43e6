"""What the stand-ins keep for backward. They read this at each call, so a change needs no new trace."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..storage.arena import Arena

# Each chunk reads and writes the whole fp32 gradient of the head, which its matmul hides at this size.
HEAD_CHUNK = 8192


class FP8:
    """What a model's FP8 stand-ins have to report."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()  # the pieces that stay in bf16, and why
        self._counters: dict[torch.device, Tensor] = {}

    def counter(self, device: torch.device) -> Tensor:
        """Of saturated values. A replayed pass adds to it too."""
        if device not in self._counters:
            self._counters[device] = torch.zeros((), dtype=torch.int64, device=device)
        return self._counters[device]

    def take_saturated(self, device: torch.device) -> Tensor:
        """The number of values that saturated on this device since the last call."""
        count = self.counter(device).clone()
        self.counter(device).zero_()
        return count


@dataclass
class Options:
    ffn_cache: str = "dense"
    arena: Arena | None = None  # with none, BitSparse gives each MLP's values a tensor of their exact size
    sign_packing: bool = False
    recompute_attention: bool = False
    head_chunk: int = HEAD_CHUNK  # tokens whose logits exist at one time
    fp8: FP8 | None = None
    # Add to an existing `.grad` inside the kernels, which saves a pass over each gradient. A parameter with a Python
    # hook is left to autograd all the same. A hook that was set from C++ cannot be seen, and would get no gradient.
    add_to_grad: bool = False
