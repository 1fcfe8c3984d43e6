"""Brings a traced graph to the canonical form of `terms`, and knows which of its nodes hold each term."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import compat, operations
from .compat import example
from .operations import Call
from .terms import Layout, Origin, Term, Terms

VIEWS = {
    *"alias chunk expand expand_as movedim mT narrow numpy_T permute select slice split split_with_sizes".split(),
    *"squeeze swapaxes t tensor_split transpose unbind unsqueeze".split(),
}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "_unsafe_view", "contiguous", "clone"}
CASTS = {"to", "type_as", "_to_copy"}
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_FLOATS = (torch.bfloat16, torch.float32)
_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them


class Value(NamedTuple):
    """A tensor, as a view of a term."""

    term: Term
    window: Tensor  # on the meta device; its strides count in the term's row-major order

    @classmethod
    def whole(cls, term: Term, shape: torch.Size) -> "Value":
        return cls(term, torch.empty(shape, device="meta"))


class Form:
    """The canonical form of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.operations = operations.find(graph)
        self.terms = Terms()
        self.term_of: dict[fx.Node, Term] = {}
        self.holders: defaultdict[Term, list[fx.Node]] = defaultdict(list)  # in the graph's order
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            value = values[node] = self._value_of(node, values)
            if isinstance(value, Value):
                self.term_of[node] = _flat(self.terms, value)
                self.holders[self.term_of[node]].append(node)

    def _value_of(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """Its example, with a Value for each plain tensor."""
        changer = self.operations.changer_of(example(node))
        self.terms.origin = Origin(changer or node, _name_of(changer or node))
        run = self.operations.runs.get(node)
        if changer or run is None or node in self.operations.other_grad_mode:
            kind = "changed" if changer else "opaque"

            def unknown(tensor: Tensor) -> Value | None:
                return Value.whole(self.terms.unique(kind, tensor), tensor.shape) if compat.is_plain(tensor) else None

            return compat.map_only(Tensor, unknown, example(node))

        reader = _Reader(self.terms)
        for source, fakes in run.inputs.items():
            reader.bind(fakes, values[source])
        sources = operations.tensors_of([example(source) for source in run.inputs])
        has_gradient = any(source.requires_grad for source in sources)
        for call in run.calls:
            if call.name == "aten.detach" and not has_gradient:  # `arange` and the other factories end in one
                reader.bind(call.result, reader.value(call.arguments["self"]))
                continue
            self.terms.origin = Origin(node, call.name.removeprefix("aten."))
            reader.bind(call.result, reader.read(call))
        return compat.map_only(Tensor, reader.value, run.result)


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _flat(terms: Terms, value: Value) -> Term:
    window = value.window
    return terms.view(value.term, Layout.of(window.shape, window.stride(), int(window.storage_offset())))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def is_last(dimension: int, tensor: Tensor) -> bool:
    return tensor.ndim > 0 and dimension in (-1, tensor.ndim - 1)


class _Reader:
    """Reads the calls of one node. A method `_name` reads `aten.name`, and gives None for a form that it lacks."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._values: dict[int, Value] = {}

    def bind(self, fakes: Any, values: Any) -> None:
        if isinstance(fakes, Tensor) and isinstance(values, Value):
            self._values[id(fakes)] = values
        elif isinstance(fakes, list | tuple) and isinstance(values, list | tuple):
            for fake, value in zip(fakes, values, strict=True):
                self.bind(fake, value)

    def value(self, fake: Tensor) -> Value:
        if id(fake) not in self._values:
            self._values[id(fake)] = Value.whole(self._terms.unique("opaque", fake), fake.shape)
        return self._values[id(fake)]

    def read(self, call: Call) -> Any:
        """The values of the call's results, or None if they are opaque."""
        name = call.name.removeprefix("aten.")
        result = call.result
        if name in VIEWS:
            return self._viewed(call)
        if not isinstance(result, Tensor) or not result.numel():
            return None
        if name in CASTS and (value := self._cast_between_floats(call.arguments["self"], result)):
            return value
        if name in RESHAPES and (value := self._reshaped_in_place(call.arguments["self"], result)):
            return value
        if name in RESHAPES or name in CASTS:
            term = self._converted(call.arguments["self"], result)
        elif result.dtype not in _FLOATS and name != "arange":
            return None
        elif name == "neg":  # It keeps the window, so that a broadcast after it joins a slice before it.
            source, window = self.value(call.arguments["self"])
            return Value(self._scaled(source, -1, result), window)
        elif name in _POWERS:
            term = self._terms.power(self._flat(call.arguments["self"]), _POWERS[name], result.dtype)
        elif name in ("relu", "tanh", "sigmoid", "cos", "sin"):
            term = self._terms.make(name, self._flat(call.arguments["self"]), dtype=result.dtype)
        elif method := _READERS.get(name):
            term = method(self, result, call.arguments)
        else:
            return None
        return term and Value.whole(term, result.shape)

    def _viewed(self, call: Call) -> Any:
        source = self.value(call.arguments["self"])
        if any(isinstance(value, Tensor) for name, value in call.arguments.items() if name not in ("self", "other")):
            return None
        arguments = compat.map_only(Tensor, lambda fake: self.value(fake).window, call.arguments)
        windows = call.operator(arguments.pop("self"), **arguments)
        return compat.map_only(Tensor, lambda window: Value(source.term, window), windows)

    def _flat(self, fake: Tensor, change: Callable[[Tensor], Tensor] = lambda window: window) -> Term:
        value = self.value(fake)
        return _flat(self._terms, Value(value.term, change(value.window)))

    def _spread(self, fake: Tensor, result: Tensor) -> Term:
        return self._flat(fake, lambda window: window.expand(result.shape))

    def _cast_between_floats(self, source: Tensor, result: Tensor) -> Value | None:
        """It keeps the window, so that a transposition before the cast cancels one after it."""
        if source.device != result.device or source.dtype not in _FLOATS or result.dtype not in _FLOATS:
            return None
        term, window = self.value(source)
        is_exact = result.dtype == torch.float32 or term.dtype == torch.bfloat16
        return Value(term if is_exact else self._terms.make("round", term, dtype=torch.bfloat16), window)

    def _reshaped_in_place(self, source: Tensor, result: Tensor) -> Value | None:
        """It keeps the window where strides can, so that a slice after it joins one before it."""
        if source.dtype != result.dtype:
            return None
        term, window = self.value(source)
        try:
            return Value(term, window.view(result.shape))
        except (RuntimeError, ValueError):
            return None

    def _converted(self, source: Tensor, result: Tensor) -> Term | None:
        """A reshape, or a cast of positions."""
        if source.device != result.device or source.numel() != result.numel():
            return None
        term = self._flat(source)
        if source.dtype == result.dtype:
            return term
        is_positions = term.kind == "arange" and term.dtype != torch.bfloat16
        if is_positions and result.dtype in (torch.float32, torch.int64) and self._terms.origin.operation != "view":
            return self._terms.make("arange", term.numel, numel=term.numel, dtype=result.dtype)
        return None

    def _scaled(self, term: Term, number: float, result: Tensor) -> Term:
        return term if number == 1 else self._terms.make("scale", term, number, dtype=result.dtype)

    def _add(self, result: Tensor, arguments: dict[str, Any], sign: int = 1) -> Term | None:
        first = self._spread(arguments["self"], result)
        second = arguments["other"]
        factor = sign * arguments["alpha"]
        if _is_number(second):
            return self._terms.make("shift", first, factor * second, dtype=result.dtype)
        if not isinstance(second, Tensor):
            return None
        second = self._scaled(self._spread(second, result), factor, result)
        return self._terms.make("add", first, second, dtype=result.dtype)

    def _sub(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        return self._add(result, arguments, sign=-1)

    def _mul(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        first = self._spread(arguments["self"], result)
        second = arguments["other"]
        if isinstance(second, Tensor):
            return self._terms.mul(first, self._spread(second, result), result.dtype)
        return self._scaled(first, second, result) if _is_number(second) else None

    def _div(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        first = self._spread(arguments["self"], result)
        second = arguments["other"]
        if arguments.get("rounding_mode"):
            return None
        if isinstance(second, Tensor):
            inverse = self._terms.power(self._spread(second, result), -1, result.dtype)
            return self._terms.mul(first, inverse, result.dtype)
        return self._scaled(first, 1 / second, result) if _is_number(second) and second else None

    def _pow(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if not _is_number(arguments["exponent"]):
            return None
        return self._terms.power(self._flat(arguments["self"]), arguments["exponent"], result.dtype)

    def _outer(self, result: Tensor, arguments: dict[str, Any]) -> Term:
        column = self._flat(arguments["self"], lambda window: window[:, None].expand(result.shape))
        return self._terms.mul(column, self._spread(arguments["vec2"], result), result.dtype)

    def _arange(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if arguments.get("start", 0) != 0 or arguments.get("step", 1) != 1:
            return None
        return self._terms.make("arange", len(result), numel=len(result), dtype=result.dtype)

    def _mean(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        x = arguments["self"]
        dimensions = arguments.get("dim") or []
        if len(dimensions) != 1 or not is_last(dimensions[0], x) or x.dtype != result.dtype:
            return None
        return self._terms.make("mean", self._flat(x), x.size(-1), numel=result.numel(), dtype=result.dtype)

    def _cat(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        parts = arguments["tensors"]
        if len(parts) != 2 or parts[0].shape != parts[1].shape or not is_last(arguments["dim"], result):
            return None
        halves = [self._flat(part) for part in parts]
        return self._terms.make("cat", *halves, result.size(-1), numel=result.numel(), dtype=result.dtype)

    def _rms_norm(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if len(arguments["normalized_shape"]) != 1:
            return None
        eps = torch.finfo(torch.float32).eps if arguments["eps"] is None else arguments["eps"]  # for bf16 too
        norm = self._terms.make("norm", self._flat(arguments["input"]), result.size(-1), eps, dtype=result.dtype)
        if arguments["weight"] is None:
            return norm
        return self._terms.mul(norm, self._spread(arguments["weight"], result), result.dtype)

    def _product(self, x: Tensor, weight: Term, bias: Tensor | None, result: Tensor) -> Term:
        operands = self._flat(x), weight, x.size(-1), result.size(-1)
        product = self._terms.make("linear", *operands, numel=result.numel(), dtype=result.dtype)
        return product if bias is None else self._terms.make("add", product, self._spread(bias, result))

    def _linear(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if arguments["weight"].ndim != 2:
            return None
        return self._product(arguments["input"], self._flat(arguments["weight"]), arguments["bias"], result)

    def _matmul(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        x, transposed = arguments.values()
        if transposed.ndim != 2:
            return None
        return self._product(x, self._flat(transposed, Tensor.t), None, result)

    def _addmm(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if arguments["alpha"] != 1 or arguments["beta"] != 1:
            return None
        return self._product(arguments["mat1"], self._flat(arguments["mat2"], Tensor.t), arguments["self"], result)

    def _embedding(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        if arguments["padding_idx"] != -1 or arguments["scale_grad_by_freq"] or arguments["sparse"]:
            return None
        operands = self._flat(arguments["weight"]), self._flat(arguments["indices"]), result.size(-1)
        return self._terms.make("embedding", *operands, numel=result.numel(), dtype=result.dtype)

    def _attention(self, result: Tensor, arguments: dict[str, Any]) -> Term:
        return self._terms.unique("attention", result, self.value(arguments["query"]).term)

    def _log_softmax(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        x = arguments["self"]
        if not is_last(arguments["dim"], x) or (x.dtype != result.dtype and result.dtype != torch.float32):
            return None
        return self._terms.make("log_softmax", self._flat(x), x.size(-1), dtype=result.dtype)

    def _loss(self, result: Tensor, arguments: dict[str, Any]) -> Term | None:
        """`cross_entropy` or `nll_loss`. The classes are in dimension 1."""
        scores = arguments["self"]
        if scores.ndim < 2:
            return None
        logits = self._flat(scores, lambda window: window.movedim(1, -1))
        if "label_smoothing" not in arguments:
            if logits.kind != "log_softmax" or logits.operands[1] != scores.size(1):
                return None
            logits = logits.operands[0]
        unusual = [name for name in ("weight", "label_smoothing") if not _is_unset(arguments.get(name))]
        reduction = " and ".join(unusual) or _REDUCTIONS[arguments["reduction"]]
        if unusual:
            return self._terms.unique("cross_entropy", result, logits, None, None, reduction, None)
        operands = logits, self._flat(arguments["target"]), scores.size(1), reduction, arguments["ignore_index"]
        return self._terms.make("cross_entropy", *operands, numel=result.numel(), dtype=result.dtype)


def _is_unset(value: object) -> bool:
    return not isinstance(value, Tensor) and not value


_READERS: dict[str, Callable[[_Reader, Tensor, dict[str, Any]], Term | None]] = {
    "add": _Reader._add,
    "addmm": _Reader._addmm,
    "arange": _Reader._arange,
    "cat": _Reader._cat,
    "concat": _Reader._cat,
    "cross_entropy_loss": _Reader._loss,
    "div": _Reader._div,
    "embedding": _Reader._embedding,
    "linear": _Reader._linear,
    "log_softmax": _Reader._log_softmax,
    "matmul": _Reader._matmul,
    "mean": _Reader._mean,
    "mm": _Reader._matmul,
    "mul": _Reader._mul,
    "nll_loss_nd": _Reader._loss,
    "outer": _Reader._outer,
    "pow": _Reader._pow,
    "rms_norm": _Reader._rms_norm,
    "scaled_dot_product_attention": _Reader._attention,
    "sub": _Reader._sub,
}
