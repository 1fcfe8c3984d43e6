"""A pass captured as two CUDA graphs, forward and backward, behind one autograd function."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.options import Options
from ..compat import bare_apply, is_batched, will_accumulate
from . import compat, flat
from .programs import Program

_captured: "weakref.WeakSet[Graphs]" = weakref.WeakSet()


def idle_bytes() -> int:
    """Memory that the graphs hold for their passes. PyTorch does not count it as allocated."""
    return sum(graphs.idle_bytes for graphs in _captured)


class Gradients:
    """The buffers that the backward graph adds to, and how their contents get to the parameters."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        buckets = flat.buckets(parameters)
        self.buffers = [bucket.new_buffer() for bucket in buckets]
        self.places = {
            parameter: bucket.view(buffer, index)
            for bucket, buffer in zip(buckets, self.buffers, strict=True)
            for index, parameter in enumerate(bucket.parameters)
        }
        self._own_users = self._users()

    def deliver(self, parameters: list[Tensor], add_to_buffers: Callable[[], None]) -> list[Tensor | None]:
        """In backward: what to return to autograd for these parameters."""
        if all(map(self._takes_in_place, parameters)):
            add_to_buffers()
            torch.autograd.graph.increment_version(self.buffers)
            return [None] * len(parameters)
        if self._users() == self._own_users:  # Autograd adopts these as `.grad`, where there is none.
            self._clear()
            add_to_buffers()
            return [self.places[parameter].detach() for parameter in parameters]
        before = [buffer.clone() for buffer in self.buffers]  # Someone still holds an earlier gradient.
        self._clear()
        add_to_buffers()
        grads: list[Tensor | None] = [self.places[parameter].clone() for parameter in parameters]
        for buffer, contents in zip(self.buffers, before, strict=True):
            buffer.data.copy_(contents)
        return grads

    def _takes_in_place(self, parameter: Tensor) -> bool:
        grad = parameter.grad
        return grad is not None and grad.is_set_to(self.places[parameter]) and will_accumulate(parameter)

    def _users(self) -> list[int]:
        return [compat.storage_users(buffer) for buffer in self.buffers]

    def _clear(self) -> None:
        for buffer in self.buffers:
            buffer.data.zero_()


class Graphs:
    def __init__(
        self, program: Program, inputs: tuple[Tensor, ...], options: Options, parameters: list[nn.Parameter]
    ) -> None:
        self._arena = options.arena
        self._user: Callable[[], object] = lambda: None  # the pass that still needs what forward left
        self._gradients = Gradients(parameters)
        self._copied = [index for index, tensor in enumerate(inputs) if not isinstance(tensor, nn.Parameter)]
        self._inputs = [self._stand_in_for(tensor) for tensor in inputs]
        self._counter = inputs[0].new_zeros(1, dtype=torch.int32)

        gc.collect()  # so that all that is reserved from here on belongs to the graphs
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        allocated = torch.cuda.memory_allocated()
        self._capture(program, options)
        pool = torch.cuda.memory_reserved() - reserved
        self.idle_bytes = pool - (torch.cuda.memory_allocated() - allocated)
        self.nbytes = pool + sum(buffer.nbytes for buffer in self._gradients.buffers)
        _captured.add(self)

    def _stand_in_for(self, tensor: Tensor) -> Tensor:
        """A parameter's alias shares its memory, but has neither its hooks nor its history."""
        if not isinstance(tensor, nn.Parameter):
            return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        alias = nn.Parameter(tensor.detach(), tensor.requires_grad)
        alias.grad = self._gradients.places.get(tensor)
        return alias

    def _capture(self, program: Program, options: Options) -> None:
        self._forward = torch.cuda.CUDAGraph()
        self._backward = torch.cuda.CUDAGraph()
        with self._capturing(self._forward):
            outputs = program(options, *self._inputs)
        torch.clear_autocast_cache()
        self._outputs = [output.detach() for output in outputs]
        (self._end,) = (index for index, output in enumerate(outputs) if output.requires_grad)
        reached = _leaves_behind(outputs[self._end])
        self._trained = [index for index, tensor in enumerate(self._inputs) if tensor in reached]
        self._d_end = torch.empty_like(outputs[self._end])
        with self._capturing(self._backward, self._forward.pool()), torch.autocast("cuda", enabled=False):
            outputs[self._end].backward(self._d_end)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
        from ..kernels.matmul import sharing_a_counter

        with (
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
            compat.refusing_waits(),  # A wait would break the capture for good.
            sharing_a_counter(self._counter),
        ):
            yield

    def is_in_use(self) -> bool:
        """Whether a forward replay still waits for its backward."""
        return self._user() is not None

    def run(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for index in self._copied:
            self._inputs[index].copy_(inputs[index])
        return bare_apply(_Replayed)(self, *[inputs[index] for index in self._trained])

    def forward(self, ctx: Any) -> tuple[Tensor, ...]:
        ctx.arena_pass = compat.arena_pass(self._arena)
        ctx.random_state = torch.cuda.get_rng_state()
        ctx.is_spent = False
        self._forward.replay()
        self._user = weakref.ref(ctx)
        outputs = tuple(output.clone() for output in self._outputs)
        ctx.mark_non_differentiable(*outputs[: self._end], *outputs[self._end + 1 :])
        return outputs

    def backward(self, ctx: Any, d_outputs: tuple[Tensor, ...]) -> list[Tensor | None]:
        if torch.is_grad_enabled() or is_batched(d_outputs[self._end]):
            raise RuntimeError(
                "a replayed pass has no second derivative (create_graph=True) and takes no batched gradients; "
                "run the model as plain PyTorch for that"
            )
        if ctx.is_spent or compat.arena_pass(self._arena) != ctx.arena_pass:
            self._run_forward_again(ctx.random_state)
        ctx.is_spent = True
        if not compat.keeps_graph():
            self._user = lambda: None
        self._d_end.copy_(d_outputs[self._end])
        return self._gradients.deliver(ctx.parameters, self._backward.replay)

    def _run_forward_again(self, random_state: Tensor) -> None:
        """For a second backward, or when another pass has taken the arena meanwhile."""
        now = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(random_state)
        if self._arena is not None:
            self._arena.reset()
        self._forward.replay()
        torch.cuda.set_rng_state(now)


def _leaves_behind(output: Tensor) -> set[Tensor]:
    """Those that its backward reaches. Any other parameter must be left without a gradient."""
    waiting: list[Any] = [output.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs, *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs = graphs.forward(ctx)  # as early as can be, since the GPU may be idle
        ctx.graphs = graphs
        ctx.parameters = list(parameters)
        ctx.save_for_backward(*parameters)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # so that autograd notices a changed parameter, and a second backward of a freed graph
        return None, *ctx.graphs.backward(ctx, d_outputs)
