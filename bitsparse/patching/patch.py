"""`patch` and `unpatch`: BitSparse in a model that was written without it.

A block gets a `forward` of its own, on the instance; its class, children and parameters stay as they are. The path is
chosen at every call, because adapters, hooks and sharding can arrive after the patch.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..arena import ArenaStats
from ..ffn import DTYPES, ffn
from .arena import Arenas
from .blocks import Block, Chain, find_blocks
from .saved import is_hidden, packing

_STATE = "_bitsparse"


def patch(model: nn.Module) -> list[str]:
    """Make the ReLU and squared-ReLU feed-forward blocks of `model` keep their hidden tensors packed, in place.

    Returns the blocks' names, as `named_modules` gives them; a second call changes nothing and returns them again.
    Raises ValueError if the model has no such block.
    """
    blocks = find_blocks(model)
    earlier = list(patches(model).values())
    chains = sum(isinstance(step, Chain) for _, block in blocks.values() for step in block.steps)
    arenas = earlier[0].arenas if earlier else Arenas(max(chains, 1))
    for module, block in blocks.values():
        if _STATE in vars(module):
            vars(module)[_STATE].block, vars(module)[_STATE].arenas = block, arenas
        else:
            PatchedForward(module, block, arenas, _replaced_forward(module)).install()
    return list(blocks)


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`, and return the names of the blocks restored. Graphs built before can still run backward."""
    found = patches(model)
    for forward in found.values():
        forward.remove()
    return list(found)


def arena_stats(model: nn.Module) -> dict[torch.device, ArenaStats]:
    """The latest pass of a patched model, for each device on which a block took the fused path. This waits for them."""
    found = patches(model)
    if not found:
        raise ValueError(f"this {type(model).__name__} is not patched: call bitsparse.patch(model) first")
    totals: dict[torch.device, ArenaStats] = {}
    for arenas in {forward.arenas for forward in found.values()}:  # several, if parts were patched one by one
        for device, arena in arenas.by_device.items():
            if (stats := arena.stats()).tiles:
                totals[device] = ArenaStats._make(map(sum, zip(stats, totals.get(device, (0,) * 5), strict=True)))
    return totals


def patches(model: nn.Module) -> dict[str, "PatchedForward"]:
    return {name: vars(module)[_STATE] for name, module in model.named_modules() if _STATE in vars(module)}


class PatchedForward:
    """The forward of one patched block."""

    def __init__(self, module: nn.Module, block: Block, arenas: Arenas, previous: Callable[..., Any] | None) -> None:
        self.owner = weakref.ref(module)  # with a cycle, `del model` would not free the weights
        self.block, self.arenas, self.previous = block, arenas, previous
        self.enabled = True

    @property
    def forward(self) -> types.MethodType:
        """What goes on the instance. A method, since any other callable is compiled anew for each layer."""

        def forward(bound: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(bound, PatchedForward):
                return bound.run(args, kwargs)
            # accelerate takes a model's forward apart, and binds the function to the model.
            if _STATE in bound.__dict__:
                return bound.__dict__[_STATE].run(args, kwargs)
            return type(bound).forward(bound, *args, **kwargs)

        # Trainers choose the columns to pass from the signature.
        vars(forward)["__signature__"] = inspect.signature(type(self.module()).forward)
        return types.MethodType(forward, self)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module()
        if not (self.enabled and torch.is_grad_enabled()):
            return self.own_forward(module, args, kwargs)
        x = only_input(self.block, args, kwargs)
        if x is not None and self.previous is None and can_fuse(module, self.block, x):
            return self.fused_forward(module, x)
        if torch.compiler.is_compiling():
            return self.own_forward(module, args, kwargs)
        with packing(functools.partial(is_hidden, self.block.widths)):
            return self.own_forward(module, args, kwargs)

    def module(self) -> nn.Module:
        module = self.owner()
        if module is None:
            raise ReferenceError("the patched module of this forward is gone: keep the module, or use copy.deepcopy")
        return module

    def own_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    def fused_forward(self, module: nn.Module, x: Tensor) -> Tensor:
        children = compat.children(module)
        for step in self.block.steps:
            if isinstance(step, str):
                x = children[step](x)
                continue
            up, down = children[step.up], children[step.down]
            x = ffn(x, up.weight, down.weight, up.bias, down.bias, step.activation, self.arenas.by_device[x.device])
        return x

    def install(self) -> None:
        vars(self.module()).update({_STATE: self, "forward": self.forward, compat.REPLICATE: self.replicate})

    def remove(self) -> None:
        attributes = vars(self.module())
        del attributes[_STATE], attributes[compat.REPLICATE]
        self.enabled = False  # Someone may have wrapped this forward since. Their wrapper has to stay, and calls it.
        if getattr(attributes.get("forward"), "__self__", None) is self:
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies a module's attributes, which would have every GPU run the first one's weights."""
        module = self.module()
        replica = getattr(type(module), compat.REPLICATE)(module)
        PatchedForward(replica, self.block, self.arenas, self.previous).install()
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets forwards that belong to it, and new arenas."""
        state = {"previous": self.previous, "enabled": self.enabled}
        return type(self), (self.module(), self.block, self.arenas, None), state


def only_input(block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The argument of a call that has just one, else None."""
    if len(args) + len(kwargs) != 1:
        return None
    return args[0] if args else kwargs.get(block.argument)


def can_fuse(module: nn.Module, block: Block, x: Any) -> bool:
    """Whether `ffn` would now do all that the block's own forward does."""
    children = compat.children(module)
    if not block.steps or tuple(children) != block.children:
        return False
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return False
    if not torch.compiler.is_compiling() and compat.in_func_transform():
        return False
    for chain in [step for step in block.steps if isinstance(step, Chain)]:
        linears = _is_plain_linear(children[chain.up]) and _is_plain_linear(children[chain.down])
        if not (linears and all(_is_untouched(children[name], kind) for name, kind in chain.between)):
            return False
    return True


def _is_plain_linear(layer: Any) -> bool:
    # Quantised and tensor-parallel weights are subclasses.
    plain = _is_untouched(layer, nn.Linear) and type(layer.weight) in (nn.Parameter, Tensor)
    return plain and layer.weight.dtype in DTYPES and layer.weight.device.type in ("cpu", "cuda")


def _is_untouched(layer: nn.Module, kind: type) -> bool:
    return type(layer) is kind and not compat.has_hooks(layer) and _replaced_forward(layer) is None


def _replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that someone has set on the instance, if any."""
    return module.__dict__["forward"] if "forward" in module.__dict__ else None
