"""How a call of a block can be fused, decided anew at every call: adapters, hooks and other forwards come and go.

A plan is a list of stages, or a string that says why there is none. A block without a plan keeps its own forward,
which is always safe.
"""

import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..blocks.ffn import compute_dtype, ffn
from ..blocks.lora import Adapter, lora_ffn
from ..blocks.routed import routed_ffn, suits_grouped_mm
from ..storage.arena import BaseArena
from .blocks import features, is_relu_module
from .layers import Projection, activation_steps, projection, unfit
from .ledger import RowBytes
from .proofs import input_name, origin, steps_of

Activation = Literal["relu", "relu2"]

_SEQUENTIAL = "torch.nn.modules.container.Sequential.forward"
_NOT_PLAIN = "its forward does more than linear, ReLU, linear"
# transformers wraps the forward of every class of experts in a choice among implementations.
_EXPERTS = "transformers.integrations.moe.use_experts_implementation.<locals>.wrapper.<locals>.forward"
_EXPERTS_ARGUMENTS = "hidden_states", "top_k_index", "top_k_weights"
_FOLLOWS_AUTOCAST = {
    "transformers.integrations.moe.grouped_mm_experts_forward": False,
    "transformers.integrations.moe.batched_mm_experts_forward": True,
    "transformers.models.nemotron_h.modeling_nemotron_h.NemotronHExperts.forward": True,
}


class Chain(NamedTuple):
    """down(activation(up(x)))."""

    up: Projection
    down: Projection
    activation: Activation

    def run(self, x: Tensor, arena: BaseArena | None) -> Tensor:
        dtype = compute_dtype(x)
        (w_up, b_up), (w_down, b_down) = self.up.parameters(x.dtype), self.down.parameters(dtype)
        # Autograd would not keep the input of a frozen layer, so the caller is free to overwrite it.
        if not w_up.requires_grad and not torch.compiler.is_compiling():
            x = x.to(dtype, copy=True)
        if self.up.adapter is None and self.down.adapter is None:
            return ffn(x, w_up, w_down, b_up, b_down, self.activation, arena)
        return lora_ffn(x, (w_up, w_down, b_up, b_down), self.up.adapter, self.down.adapter, self.activation, arena)

    def row_bytes(self, x: Tensor) -> RowBytes:
        (hidden, width), size = self.up.weight.shape, compute_dtype(x).itemsize
        up_copy, down_copy = _copied_bytes(self.up.adapter, x), _copied_bytes(self.down.adapter, x)
        keeps_input = self.up.weight.requires_grad or up_copy == 0
        keeps_activation = self.down.weight.requires_grad or down_copy == 0
        keeps_relu = self.up.weight.requires_grad or self.up.adapter is not None or x.requires_grad
        tensors = int(keeps_relu) + int(keeps_activation and not (keeps_relu and self.activation == "relu"))
        dense = hidden * (tensors * size + (down_copy or 0)) + width * (up_copy or 0)
        extra = 0.0 if keeps_input else width * size
        if self.up.adapter is not None and self.up.adapter.dropout:
            extra += width * size
        if self.down.adapter is not None and self.down.adapter.dropout:  # A GPU keeps its mask as bytes.
            dense, extra = dense + hidden * (1 if x.is_cuda else self.down.adapter.a.dtype.itemsize), extra + hidden / 8
        copied = _scaled_bytes(self.up.adapter) + _scaled_bytes(self.down.adapter)
        return RowBytes(width, hidden, dense, extra, copied)


def _scaled_bytes(adapter: Adapter | None) -> int:
    """The fused path keeps an adapter's matrices in float32, and the first one scaled."""
    if adapter is None:
        return 0
    return 4 * (adapter.a.numel() + (0 if adapter.b.dtype == torch.float32 else adapter.b.numel()))


def _copied_bytes(adapter: Adapter | None, x: Tensor) -> int | None:
    """For each value of an adapter's input, the size of the copy that PEFT keeps: 0 if it keeps the input itself."""
    if adapter is None:
        return None
    own = compute_dtype(x)
    dtype = own if torch.is_autocast_enabled(x.device.type) else adapter.a.dtype
    return dtype.itemsize if adapter.dropout or adapter.a.dtype != own else 0


class Experts(NamedTuple):
    """transformers' ungated experts, with the routing of one call."""

    w_up: Tensor
    w_down: Tensor
    experts: Tensor
    weights: Tensor
    activation: Activation
    follows_autocast: bool

    def dtype(self, x: Tensor) -> torch.dtype:
        return compute_dtype(x) if self.follows_autocast else self.w_up.dtype

    def run(self, x: Tensor, arena: BaseArena | None) -> Tensor:
        # Unlike a frozen chain, this keeps x itself: the shared expert keeps it anyway, and no model overwrites it.
        rows, w_up, w_down = (tensor.to(self.dtype(x)) for tensor in (x, self.w_up, self.w_down))
        with torch.autocast(x.device.type, enabled=False):
            y = routed_ffn(rows, w_up, w_down, self.experts, self.weights, self.activation, arena, sign_packing=True)
        return y.to(x.dtype)

    def row_bytes(self, x: Tensor) -> RowBytes:
        (_, hidden, width), size = self.w_up.shape, self.dtype(x).itemsize
        hiddens = 1 + int(self.activation == "relu2" and self.w_down.requires_grad)
        narrows = int(self.w_up.requires_grad) + int(self.weights.requires_grad)
        dense = (hiddens * hidden + narrows * width) * size
        return RowBytes(width, hidden, dense, width * size / max(self.experts.shape[-1], 1))


class Plan(NamedTuple):
    x: Any
    stages: list[Any]  # chains or experts, and the layers around them
    reason: str  # for the report


def plan_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | str:
    forward = type(module).forward
    written_at = origin(forward)
    if written_at == _EXPERTS:
        return _plan_experts(module, _positional(_EXPERTS_ARGUMENTS, args, kwargs))
    stages = _stages(list(compat.children(module).values()) if written_at == _SEQUENTIAL else _traced_steps(module))
    if isinstance(stages, str):
        return stages
    given = _positional((input_name(forward),), args, kwargs)
    if given is None:
        return "it was called with other arguments than its input"
    x = given[0]
    # A Sequential may start from token ids.
    if (isinstance(stages[0], Chain) or type(x) is not Tensor or x.is_nested) and (why := unfit(x)):
        return f"its input {why}"
    sides = [side for stage in stages if isinstance(stage, Chain) for side in (stage.up, stage.down)]
    adapted = [side for side in sides if side.adapter is not None]
    if any(_narrows_adapter(side, x) for side in adapted):
        return "its adapters are wider than its float16 weights, and could overflow in that type"
    if adapted and x.numel() == 0:
        return "its input is empty"
    return Plan(x, stages, "it is a plain block with LoRA" if adapted else "it is a plain block")


def _positional(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    rest = names[len(args) :]
    if len(args) + len(kwargs) != len(names) or not all(name in kwargs for name in rest):
        return None
    return *args, *[kwargs[name] for name in rest]


def _narrows_adapter(side: Any, x: Tensor) -> bool:
    """The fused path multiplies adapters in the block's type. bfloat16 has the range for that."""
    narrow = torch.float16 in (x.dtype, side.weight.dtype) and side.adapter.a.dtype != torch.float16
    return narrow and not torch.is_autocast_enabled(x.device.type)


def _traced_steps(module: nn.Module) -> list[Any]:
    """The layers that its forward calls one on top of the other, and the names of functions between them."""
    children = compat.children(module)
    steps = steps_of(type(module).forward, tuple([name for name in children if children[name] is not None]), ())
    return [children[step[1:]] if step[0] == "." else step for step in steps or ()]


def _stages(steps: list[Any]) -> list[Any] | str:
    """Every ReLU needs two linear layers to itself. If one is left over, hooks are better, since they pack that too."""
    stages: list[Any] = []
    up_at = None  # the place of the latest linear layer, unless it is in a chain
    for step in steps:
        stages.append(step)
        if isinstance(step, str) or features(step) is None:
            continue
        if up_at is not None and _has_activation(stages[up_at:]):
            chain = _chain(stages[up_at:])
            if isinstance(chain, str):
                return chain
            stages = [*stages[:up_at], chain]
            up_at = None
        else:
            up_at = len(stages) - 1
    others = [stage for stage in stages if not isinstance(stage, Chain)]
    return _NOT_PLAIN if len(others) == len(stages) or _has_activation(others) else stages


def _has_activation(steps: list[Any]) -> bool:
    return any(isinstance(step, str) or is_relu_module(step) for step in steps)


def _chain(steps: list[Any]) -> Chain | str:
    """From layers, and the names of functions between them."""
    up, activation, down = projection(steps[0]), _activation(steps[1:-1]), projection(steps[-1])
    if isinstance(up, str):
        return f"its up layer {up}"
    if isinstance(down, str):
        return f"its down layer {down}"
    return Chain(up, down, activation) if activation == "relu" or activation == "relu2" else activation


def _activation(steps: list[Any]) -> Any:
    """An `Activation`, or why the steps are none."""
    functions: list[str] = []
    for step in steps:
        inner = (step,) if isinstance(step, str) else activation_steps(step)
        if isinstance(inner, str):
            return f"a layer between its projections {inner}"
        functions += inner
    if functions == ["relu"]:
        return "relu"
    # At 0 a clamp has another derivative than a ReLU, and the square makes both 0.
    return "relu2" if functions == ["relu", "square"] or functions == ["clamp", "square"] else _NOT_PLAIN


def _plan_experts(module: Any, given: tuple[Any, ...] | None) -> Plan | str:
    chosen = _implementation(type(module).forward, module.config._experts_implementation)
    if chosen not in _FOLLOWS_AUTOCAST or given is None:
        return "its experts run by code that is not known to be plain"
    if module.has_gate or module.has_bias or module.is_transposed:
        return "its experts have a gate, biases or transposed weights"
    activation = _activation([module.act_fn])
    if activation != "relu" and activation != "relu2":
        return activation
    x, experts, weights = given
    stage = Experts(module.up_proj, module.down_proj, experts, weights, activation, _FOLLOWS_AUTOCAST[chosen])
    if why := unfit(stage.w_up) or unfit(stage.w_down) or unfit(x) or unfit(weights):
        return f"a weight or an input of its experts {why}"
    if not suits_grouped_mm(stage.w_up, stage.w_down, stage.dtype(x)):
        return "the rows of its experts are no multiple of 16 bytes"
    return Plan(x, [stage], "it is a set of plain experts")


@compat.constant_when_compiled
def _implementation(forward: Any, name: str | None) -> str:
    """The origin of the function that transformers would pick."""
    scope = inspect.getclosurevars(forward).nonlocals
    if not {"experts_interface", "original_forward"} <= scope.keys():
        return ""
    return origin(scope["experts_interface"].get_interface(name, scope["original_forward"]))
