"""Replays a traced pass as two CUDA graphs, forward and backward, so that the host no longer sets the pace.

A CUDA graph freezes every Python value. Here that is safe, because it sits behind the guards of torch.compile: a value
that changes leads to another trace. Tensors are either parameters, whose addresses are checked, or copied in. Random
numbers go on from the generator's state, and the arena finds its misses on the device.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import once_differentiable

from bitsparse.compat import bare_apply, will_accumulate
from speedrun import compat
from speedrun.compiler import Program
from speedrun.hardware import memory
from speedrun.lean import Options

EAGER_PASSES = 2  # the first makes the gradients and the second adds to them, and each compiles what it needs
_CAPTURES = 3  # of one program, at most

_captured: "weakref.WeakSet[_Graphs]" = weakref.WeakSet()


def idle_bytes() -> int:
    """Memory that the graphs hold for their passes. PyTorch does not count it as allocated."""
    return sum(graphs.idle_bytes for graphs in _captured)


def obstacle(module: fx.GraphModule) -> str:
    """Why this traced graph cannot be replayed, or nothing."""
    if reason := compat.ends_in_a_break(module):
        return f"the model is not traced as one graph ({reason})"
    nodes = [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]
    values = {node: value for node in nodes if isinstance(value := compat.example(node), Tensor)}
    if names := [node.name for node, value in values.items() if not value.is_cuda]:
        return f"the model uses a tensor on the CPU, {names[0]}"
    if names := [str(node.target) for node in nodes if node.op == "call_function" and compat.is_opaque(node.target)]:
        return f"the tracer cannot see what {names[0]} reads"
    mutated = compat.mutated_storages(module.graph)
    for node in module.graph.find_nodes(op="placeholder"):
        if node not in values or values[node].untyped_storage() in mutated:
            return f"the pass changes {node.name}, or takes it from Python"
    return ""


class Replay:
    """Runs a model's programs: eagerly at first, and whenever a replay would not be the same. It holds one capture."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._graphs: _Graphs | None = None
        self._passes: Counter[Program] = Counter()
        self._captures: Counter[Program] = Counter()

    @property
    def nbytes(self) -> int:
        """All that the graphs hold, with their gradients."""
        return 0 if self._graphs is None else self._graphs.nbytes

    def __call__(self, program: Program, inputs: tuple[Tensor, ...], note: Callable[[str], None]) -> Any:
        graphs = self._graphs
        if graphs is not None and graphs.is_in_use():
            return program(self._options, *inputs)
        if graphs is None or graphs.frozen != _frozen(program, inputs, self._options):
            del graphs
            self._passes[program] += 1
            if self._passes[program] <= EAGER_PASSES or self._captures[program] > _CAPTURES:
                return program(self._options, *inputs)
            self._passes[program], self._graphs = 0, None
            if reason := self._capture(program, inputs):
                self._captures[program] = _CAPTURES + 1
                note(f"passes are not replayed, because {reason}")
                return program(self._options, *inputs)
            note("passes are replayed as CUDA graphs")
        return bare_apply(_Replayed)(self._graphs, *inputs)

    def _capture(self, program: Program, inputs: tuple[Tensor, ...]) -> str:
        """Returns the reason if it cannot."""
        self._captures[program] += 1
        if self._captures[program] > _CAPTURES:
            return "the trace, the parameters' addresses or the arena keep changing"
        if any(each.requires_grad and not (isinstance(each, nn.Parameter) and each.is_leaf) for each in inputs):
            return "a tensor that is no parameter needs a gradient"
        try:
            self._graphs = _Graphs(program, inputs, self._options)
        except RuntimeError as error:
            if memory.is_out_of_memory(error):
                raise
            return f"the capture failed: {str(error).splitlines()[0]}"
        return ""


def _frozen(program: Program, inputs: tuple[Tensor, ...], options: Options) -> tuple[Any, ...]:
    """What a capture depends on and the tracer does not guard."""
    return program, *vars(options).values(), [each.data_ptr() for each in inputs if isinstance(each, nn.Parameter)]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, counter: Tensor, pool: Any = None) -> Iterator[None]:
    from bitsparse.kernels.matmul import sharing_a_counter

    # A wait for the device would break the capture for good. This turns it into an exception first.
    with (
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        compat.refusing_waits(),
        sharing_a_counter(counter),
    ):
        yield


class _Graphs:
    def __init__(self, program: Program, inputs: tuple[Tensor, ...], options: Options) -> None:
        self.frozen, self.arena = _frozen(program, inputs, options), options.arena
        self.user: Callable[[], Any] = lambda: None
        # The graphs get twins of the parameters, which share their memory but have neither hooks nor a history.
        self.inputs = [_twin(each) for each in inputs]
        self.copied = [at for at, each in enumerate(inputs) if not isinstance(each, nn.Parameter)]
        self.trained = [at for at, each in enumerate(inputs) if each.requires_grad]
        self.grads = [_take_over_grad(inputs[at]) for at in self.trained]
        for at, grad in zip(self.trained, self.grads, strict=True):
            self.inputs[at].grad = grad
        self.counter = inputs[0].new_zeros(1, dtype=torch.int32)

        gc.collect()  # so that all that is reserved from here on belongs to the graphs
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        reserved, allocated = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self._reset_arena()
        with _capturing(self.forward, self.counter):
            outputs = program(options, *self.inputs)
        self.differentiable = [output.requires_grad for output in outputs]
        ends = [output for output in outputs if output.requires_grad]
        self.outputs, self.d_outputs = [output.detach() for output in outputs], [torch.empty_like(end) for end in ends]
        with _capturing(self.backward, self.counter, self.forward.pool()):
            torch.autograd.backward(ends, self.d_outputs)
        pool = torch.cuda.memory_reserved() - reserved
        self.idle_bytes = pool - (torch.cuda.memory_allocated() - allocated)
        self.nbytes = pool + sum(grad.nbytes for grad in self.grads)
        _captured.add(self)

    def _reset_arena(self) -> None:
        if self.arena is not None:
            self.arena.reset()

    def is_in_use(self) -> bool:
        """Whether a forward replay still waits for its backward."""
        return self.user() is not None

    def run_forward_again(self, random_state: Tensor) -> None:
        """For when another pass has taken the arena between forward and backward."""
        now = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(random_state)
        self._reset_arena()
        self.forward.replay()
        torch.cuda.set_rng_state(now)

    def add_gradients(self, parameters: list[Tensor]) -> bool:
        """Runs backward straight into `.grad`, if that is the same as returning the gradients to autograd."""
        pairs = list(zip(parameters, self.grads, strict=True))
        for parameter, grad in pairs:
            ours = compat.is_alone(grad) if parameter.grad is None else parameter.grad.is_set_to(grad)
            if not (ours and will_accumulate(parameter)):
                return False
        if cleared := [(parameter, grad) for parameter, grad in pairs if parameter.grad is None]:
            _zero([grad for _, grad in cleared])
            for parameter, grad in cleared:
                parameter.grad = grad.detach()
        self.backward.replay()
        torch.autograd.graph.increment_version(self.grads)
        return True

    def new_gradients(self) -> list[Tensor]:
        """Runs backward, and leaves the graph's own gradients as they were."""
        before = [grad.clone() for grad in self.grads]
        _zero(self.grads)
        self.backward.replay()
        for at, grad in enumerate(self.grads):
            result = grad.clone()
            grad.copy_(before[at])
            before[at] = result
        return before


def _zero(tensors: list[Tensor]) -> None:
    for dtype in {tensor.dtype for tensor in tensors}:  # a list of mixed types takes a launch for each tensor
        torch._foreach_zero_([tensor for tensor in tensors if tensor.dtype == dtype])


def _twin(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _take_over_grad(parameter: Tensor) -> Tensor:
    grad = torch.zeros_like(parameter)
    if parameter.grad is not None:
        parameter.grad = grad.copy_(parameter.grad).detach()
    return grad


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *inputs: Tensor) -> tuple[Tensor, ...]:
        for at in graphs.copied:
            graphs.inputs[at].copy_(inputs[at])
        ctx.arena_pass, ctx.random_state = compat.arena_pass(graphs.arena), torch.cuda.get_rng_state()
        graphs.forward.replay()  # as early as can be, since the GPU may be idle
        ctx.graphs, ctx.parameters = graphs, [inputs[at] for at in graphs.trained]
        ctx.save_for_backward(*ctx.parameters)  # so that autograd notices a change to them
        graphs.user = weakref.ref(ctx)
        outputs = tuple(output.clone() for output in graphs.outputs)
        ctx.mark_non_differentiable(
            *(o for o, wanted in zip(outputs, graphs.differentiable, strict=True) if not wanted)
        )
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        graphs, _ = ctx.graphs, ctx.saved_tensors
        if graphs.user() is not ctx:
            raise RuntimeError("a replayed pass can run backward only once; pass --replay false")
        graphs.user = lambda: None
        if compat.arena_pass(graphs.arena) != ctx.arena_pass:
            graphs.run_forward_again(ctx.random_state)
        wanted = [grad for grad, wanted in zip(d_outputs, graphs.differentiable, strict=True) if wanted]
        for static, grad in zip(graphs.d_outputs, wanted, strict=True):
            static.copy_(grad)
        grads = (
            {}
            if graphs.add_gradients(ctx.parameters)
            else dict(zip(graphs.trained, graphs.new_gradients(), strict=True))
        )
        return None, *(grads.get(at) for at in range(len(graphs.inputs)))
