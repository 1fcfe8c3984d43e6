"""Decides when a pass runs as CUDA graphs, so that the host no longer sets the pace.

A CUDA graph freezes every Python value. Here that is safe, because it sits behind the guards of torch.compile: a value
that changes leads to another trace. Tensors are either parameters, whose addresses are checked, or copied in. Random
numbers go on from the generator's state, and the arena finds its misses on the device.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..blocks.options import Options
from ..compat import in_backward, saved_hooks
from ..storage.arena import is_capturing
from . import compat, operations
from .compat import example
from .graphs import Graphs
from .pieces import location
from .programs import Program

EAGER_PASSES = 2  # the first makes the gradients and the second may add to them, and each compiles what it needs
_CAPTURES = 3  # of one program, at most
_OUTPUT_BYTES = 2**26  # The graphs hold the outputs, and each pass copies them.
_KNOWN_OPERATORS = ("aten.", "prims.", "bitsparse.")


def obstacle(module: fx.GraphModule) -> str:
    """Why this traced graph cannot be replayed, or nothing."""
    for node in _all_nodes(module):
        if any(not tensor.is_cuda for tensor in operations.tensors_of(example(node))):
            return f"the model uses a tensor on the CPU, {node.name}"
    return obstacle_on_any_device(module)


def obstacle_on_any_device(module: fx.GraphModule) -> str:
    for node in _all_nodes(module):
        if node.op == "call_function" and _is_opaque(node):
            return f"the tracer cannot see what {node.name} reads, at {location(node)}"
    found = operations.find(module.graph)
    outputs = [example(node) for node in module.graph.output_node().all_input_nodes]
    returned = set(operations.storages_of(outputs))
    for node in module.graph.find_nodes(op="placeholder"):
        if not compat.is_plain(example(node)):
            return f"{node.name} is not an ordinary tensor"
        if changer := found.changer_of(example(node)):
            return f"the pass may change {node.name}, at {location(changer)}"
        if example(node).untyped_storage() in returned:
            return f"the pass returns {node.name}"
    tensors = operations.tensors_of(outputs)
    if len(tensors) != len(outputs) or sum(tensor.requires_grad for tensor in tensors) != 1:
        return "the pass does not return just one tensor that needs a gradient"
    if sum(tensor.nbytes for tensor in tensors) > _OUTPUT_BYTES:
        return "the pass returns large tensors"
    return ""


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]


def _is_opaque(node: fx.Node) -> bool:
    if compat.is_operator(node.target):
        return not str(node.target).startswith(_KNOWN_OPERATORS)
    if compat.is_higher_order(node.target):
        return not operations.subgraphs_of(node)
    return not compat.is_torch_function(node.target)


class Replay:
    """Runs a model's programs: eagerly at first, and whenever a replay would not be the same. It holds one capture."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model = model
        self._options = options
        self._graphs: Graphs | None = None
        self._frozen: tuple[object, ...] = ()
        self._passes: Counter[Program] = Counter()  # in a row, since the last replay
        self._captures: Counter[Program] = Counter()
        self._failures: dict[Program, str] = {}
        self.why_not = "no pass with gradients has run on a GPU"  # the last pass was not replayed, or nothing if it was
        self.is_obstructed = False  # by the model's own code, in the last pass
        self.ran_out_of_memory = False

    @property
    def nbytes(self) -> int:
        """All that the graphs hold, with their gradients."""
        return 0 if self._graphs is None else self._graphs.nbytes

    def __call__(self, program: Program, inputs: tuple[Tensor, ...], obstacle: str) -> Any:
        self.is_obstructed = bool(obstacle)
        self.why_not = obstacle or self._failures.get(program) or self._prepare(program, inputs)
        if self.why_not or self._graphs is None:
            return program(self._options, *inputs)
        self._passes.clear()
        return self._graphs.run(inputs)

    def _prepare(self, program: Program, inputs: tuple[Tensor, ...]) -> str:
        """Has graphs ready for this pass, or returns why not."""
        if saved_hooks() or in_backward() or is_capturing(inputs[0].device):
            return "it runs under a checkpoint, saved-tensor hooks or another capture"
        if self._graphs is not None and self._graphs.is_in_use():
            return "an earlier pass still waits for its backward"
        addresses = [tensor.data_ptr() for tensor in inputs if isinstance(tensor, nn.Parameter)]
        frozen = program, *vars(self._options).values(), addresses  # what the tracer does not guard
        if frozen == self._frozen:
            return ""
        self._passes[program] += 1
        if self._passes[program] <= EAGER_PASSES:
            return f"the first {EAGER_PASSES} passes run eagerly"
        self._graphs = None
        self._frozen = ()
        if failure := self._capture(program, inputs):
            self._failures[program] = failure
            return failure
        self._frozen = frozen
        return ""

    def _capture(self, program: Program, inputs: tuple[Tensor, ...]) -> str:
        """Returns the reason if it cannot."""
        self._captures[program] += 1
        if self._captures[program] > _CAPTURES:
            return "the trace, the parameters' addresses or the arena keep changing"
        parameters = list(self._model.parameters())
        if {tensor for tensor in inputs if tensor.requires_grad} - set(parameters):
            return "a tensor that is no parameter of the model needs a gradient"
        try:
            self._graphs = Graphs(program, inputs, self._options, parameters)
        except RuntimeError as error:
            self.ran_out_of_memory |= isinstance(error, torch.OutOfMemoryError)
            return f"the capture failed: {str(error).splitlines()[0]}"
        return ""
