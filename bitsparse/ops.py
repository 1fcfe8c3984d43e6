"""Turns a block into two custom ops, one for each direction.

The compiler sees neither the arena nor the hidden tensors, so it cannot keep the one or copy the other. An arena comes
in as a CPU handle, and goes on to backward as a CPU tag that says which pass the values belong to.

Dispatching an op that is written in Python costs host time, so eager calls that nothing traces go around it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import compat
from .kernels.choice import kernel_path as kernel_path  # public under this path

# The ops choose their buffer on the host, so mode="reduce-overhead" has to run them between its CUDA graphs.
TAGS = (torch.Tag.cudagraph_unsafe,)
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})
_AS_IT_IS = contextlib.nullcontext()
_CURE = "use plain PyTorch: the model that was given to bitsparse.compile, or bitsparse.unpatch(model) for a patch"


def define_block(
    name: str,
    forward: Callable[..., tuple[Tensor, ...]],
    fake_forward: Callable[..., tuple[Tensor, ...]],
    gradients: Callable[..., list[Tensor]],
    *,
    inputs: int,
    adds_bias: bool = True,
) -> Callable[..., Tensor]:
    """A differentiable function with the arguments of `forward`, which returns its first result.

    `forward` takes the `inputs` tensors that backward needs, then the bias of its output if it `adds_bias`, then
    anything else, and last `squared` and `sign_packing`. Its other results are saved.

    `gradients(dy, *inputs, saved, needs, squared, sign_packing)` returns those of the inputs that `needs` asks for.
    The compiler's cache knows a backward op only by its forward's name, so a new signature needs a new `name`.
    """
    forward_op = torch.library.custom_op(f"bitsparse::{name}_forward", forward, mutates_args=(), tags=TAGS)
    backward_op = torch.library.custom_op(f"bitsparse::{name}_backward", gradients, mutates_args=(), tags=TAGS)

    def save(ctx: Any, inputs_: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        ctx.options = inputs_[-2:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs_[:inputs], *results[1:])

    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        found: list[Tensor | None] = []
        if dy is not None:
            if not torch.compiler.is_compiling() and compat.is_batched(dy):
                _refuse_batched_gradients()
            saved, wanted = _saved_tensors(ctx), list(needs[:inputs])
            # With gradients on, the op is there to refuse a second backward pass.
            run = backward_op if torch.is_grad_enabled() or _needs_dispatch(dy, (dy, *saved)) else gradients
            results = iter(run(dy, *saved[:inputs], saved[inputs:], wanted, *ctx.options))
            found = [next(results) if need else None for need in wanted]
            found.append(dy.sum(0) if adds_bias and needs[inputs] else None)
        return *found, *[None] * (len(needs) - len(found))

    forward_op.register_fake(fake_forward)
    forward_op.register_autograd(backward, setup_context=lambda ctx, inputs, output: save(ctx, inputs, output))
    backward_op.register_fake(_fake_gradients)
    backward_op.register_autograd(refuse_double_backward)
    backward_op.register_vmap(_refuse_batched_gradients)

    def forward_and_save(ctx: Any, *arguments: Any) -> Tensor:
        results = forward(*arguments)
        save(ctx, arguments, results)
        return results[0]

    methods = {"forward": staticmethod(forward_and_save), "backward": staticmethod(backward)}
    undispatched = compat.bare_apply(type(f"bitsparse_{name}", (torch.autograd.Function,), methods))

    def block(*arguments: Any) -> Tensor:
        if _needs_dispatch(arguments[0], arguments[: inputs + adds_bias]):
            return forward_op(*arguments)[0]
        return undispatched(*arguments)

    return block


def refuse_double_backward(*_: Any) -> NoReturn:
    raise RuntimeError(f"a BitSparse block does not support double backward; {_CURE}")


def _refuse_batched_gradients(*_: Any) -> NoReturn:
    raise RuntimeError(f"a BitSparse block does not support batched gradients; {_CURE}")


def _fake_gradients(dy: Tensor, *arguments: Any) -> list[Tensor]:
    *inputs, _, needs, _, _ = arguments
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(inputs, needs, strict=True) if need]


def _saved_tensors(ctx: Any) -> list[Any]:
    try:
        return list(ctx.saved_tensors)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        cause = "A BitSparse block needs its input and its parameters in backward, frozen or not, to recompute misses"
        raise RuntimeError(f"{error}\n{cause}. Change a copy instead; or {_CURE}.") from None


def _needs_dispatch(x: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    """Whether a compiler, a mode, a transform or a kind of tensor has to see the block as one op."""
    if torch.compiler.is_compiling() or compat.dispatch_modes() > 0 or compat.in_func_transform():
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors)) or x.is_meta


def under_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cuda" if x.is_cuda else x.device.type)


def plain_context(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """No autocast, and the tensor's own GPU as the one that Triton launches on."""
    return _AS_IT_IS if compat.on_current_device(x) and not under_autocast(x) else _without_autocast(x)


@contextlib.contextmanager
def _without_autocast(x: Tensor) -> Iterator[None]:
    with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
        yield
