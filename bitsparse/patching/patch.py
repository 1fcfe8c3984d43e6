"""`patch` and `unpatch`: BitSparse in a model that was written without it.

A block gets a `forward` of its own, on the instance; its class, children and parameters stay as they are. The path is
chosen at every call, because adapters, hooks and sharding can arrive after the patch.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from .. import compat
from ..storage.arena import ArenaStats
from .arena import Arenas, BlockArena
from .blocks import Block, find_blocks, why_none
from .ledger import warn_while_compiling
from .plans import Chain, Experts, Plan, plan_call
from .saved import is_hidden, packing, under_checkpoint_hooks

_STATE = "_bitsparse"
_SCRIPT = "__prepare_scriptable__"  # which torch.jit.script calls on every module that has it


def patch(model: nn.Module) -> list[str]:
    """Make the ReLU and squared-ReLU feed-forward blocks of `model` keep their hidden tensors packed, in place.

    Returns the blocks' names, as `named_modules` gives them; a second call changes nothing and returns them again.
    Raises ValueError if the model has no such block.
    """
    blocks = find_blocks(model)
    if not blocks:
        raise ValueError(why_none(model))
    earlier = list(patches(model).values())
    chains = sum(max(1, len(compat.children(module)) // 3) for module, _ in blocks.values())
    arenas = earlier[0].arenas if earlier else Arenas(chains)
    for module, block in blocks.values():
        if _STATE in vars(module):
            vars(module)[_STATE].join(block, arenas)
        else:
            PatchedForward(module, block, arenas, vars(module).get("forward")).install()
    return list(blocks)


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch`, and return the names of the blocks restored. Graphs built before can still run backward."""
    found = patches(model)
    for forward in found.values():
        forward.remove()
    return list(found)


def arena_stats(model: nn.Module) -> dict[torch.device, ArenaStats]:
    """The latest pass of a patched model, for each device on which a block took the fused path. This waits for them."""
    found = required_patches(model)
    totals: dict[torch.device, ArenaStats] = {}
    for arenas in {forward.arenas for forward in found.values()}:  # several, if parts were patched one by one
        for device, arena in arenas.by_device.items():
            if (stats := arena.stats()).tiles:
                totals[device] = ArenaStats._make(map(sum, zip(stats, totals.get(device, (0,) * 5), strict=True)))
    return totals


def patches(model: nn.Module) -> dict[str, "PatchedForward"]:
    return {name: vars(module)[_STATE] for name, module in model.named_modules() if _STATE in vars(module)}


def required_patches(model: nn.Module) -> dict[str, "PatchedForward"]:
    if found := patches(model):
        return found
    raise ValueError(f"this {type(model).__name__} is not patched: call bitsparse.patch(model) first")


class PatchedForward:
    """The forward of one patched block."""

    def __init__(self, module: nn.Module, block: Block, arenas: Arenas, previous: Callable[..., Any] | None) -> None:
        self.owner = weakref.ref(module)  # with a cycle, `del model` would not free the weights
        self.block, self.arenas, self.previous = block, arenas, previous
        self.arena, self.enabled = BlockArena(arenas), True

    def join(self, block: Block, arenas: Arenas) -> None:
        if arenas is not self.arenas:
            self.arenas = arenas
            self.arena = BlockArena(arenas)
        self.block = block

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
        if not (self.enabled and torch.is_grad_enabled()) or _is_transformed():
            return self.own_forward(module, args, kwargs)
        eager = not torch.compiler.is_compiling()
        record = self.arena.record
        # A checkpoint must save the same tensors both times, whatever hook or patch has come or gone in between.
        if eager and (under_checkpoint_hooks() or compat.in_backward()):
            record.note_checkpoint()
            return self.own_forward(module, args, kwargs)
        plan = plan_unless_replaced(module, self.previous, args, kwargs)
        if isinstance(plan, Plan):
            return self.fused_forward(plan)
        if not eager:
            reason = f"compiled code can only be fused, but {plan}"
            warn_while_compiling(reason)
            compat.with_side_effects(record.route, "unchanged", reason)
            return self.own_forward(module, args, kwargs)
        record.route("hooks", plan)
        with packing(functools.partial(is_hidden, self.block.widths), record):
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

    def fused_forward(self, plan: Plan) -> Any:
        x = plan.x
        row_bytes = []
        for stage in plan.stages:
            if isinstance(stage, (Chain, Experts)):
                row_bytes.append(stage.row_bytes(x))
                x = stage.run(x, self.arena)
            else:
                x = stage(x)
        compat.with_side_effects(self.arena.record.route, "fused", plan.reason, tuple(row_bytes))
        return x

    def install(self) -> None:
        methods = {"forward": self.forward, compat.REPLICATE: self.replicate, _SCRIPT: self.refuse_script}
        vars(self.module()).update({_STATE: self, **methods})

    def remove(self) -> None:
        attributes = vars(self.module())
        del attributes[_STATE], attributes[compat.REPLICATE]
        attributes.pop(_SCRIPT, None)  # a model that 0.1.0 pickled has none
        self.enabled = False  # Someone may have wrapped this forward since. Their wrapper has to stay, and calls it.
        if getattr(attributes.get("forward"), "__self__", None) is self:
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies a module's attributes, which would have every GPU run the first one's weights."""
        module = self.module()
        replica = getattr(type(module), compat.REPLICATE)(module)
        forward = PatchedForward(replica, self.block, self.arenas, self.previous)
        forward.arena = self.arena
        forward.install()
        return replica

    def refuse_script(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot read a block under the BitSparse patch: call bitsparse.unpatch first"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets forwards that belong to it, and new arenas."""
        state = {"previous": self.previous, "enabled": self.enabled}
        return type(self), (self.module(), self.block, self.arenas, None), state


def plan_unless_replaced(module: nn.Module, replaced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | str:
    """`replaced` is the forward that the instance had before the patch, if any."""
    if replaced is not None:
        return "its forward had been replaced on the instance, as device_map does"
    return plan_call(module, args, kwargs)


def _is_transformed() -> bool:
    """Whether the call is being exported, or differentiated by other means than backward."""
    if compat.is_exporting() or compat.in_forward_mode():
        return True
    return compat.in_func_transform() or torch.jit.is_tracing()
