"""`verify`: runs a batch as plain PyTorch and as compiled, and sets both beside a run in fp32.

In 16-bit types two right results differ by their rounding. So a compiled gradient passes if its error against fp32 is
at most 1.5 times that of plain PyTorch. All three runs use copies of the model.
"""

import copy
import statistics
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..patching.report import table
from . import compat, models
from .operations import tensors_of
from .replay import EAGER_PASSES

Tensors = dict[str, Tensor]

_OUTPUT = "(the output)"
_SMALL = "(small parameters)"
_SMALL_NUMEL = 64  # The rounding error of fewer values is too much a matter of chance, so these are judged together.
_MOST_DRAWS = 16  # of the small parameters' errors, which a single scalar often dominates
_NUDGE = 0.01  # to each weight, which gives a new draw of every rounding
_FP32_LIMIT = 1e-5
_FP8_LIMIT = 0.2
_ROUNDING_MARGIN = 1.5
_NEGLIGIBLE = 0.01  # of the typical gradient's size. One that is zero in exact arithmetic is measured against this.


class Error(NamedTuple):
    """Of one gradient, relative to its size in fp32."""

    compiled: float
    plain: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.compiled <= self.limit


@dataclass(frozen=True)
class Verdict:
    """True if every error is within its limit."""

    errors: dict[str, Error]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return all(error.passes for error in self.errors.values())

    def __str__(self) -> str:
        lines: list[tuple[str, ...]] = [("gradient", "verdict", "compiled error", "plain error", "limit", "")]
        for name, error in self.errors.items():
            lines.append((name, "ok" if error.passes else "WRONG", *(f"{figure:.2e}" for figure in error), ""))
        wrong = sum(not error.passes for error in self.errors.values())
        outcome = (
            f"FAILED: {wrong} of {len(self.errors)} errors are above" if wrong else "passed: every error is within"
        )
        return "\n".join([table(lines), *self.notes, f"{outcome} the limit"])


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verdict:
    """Run a batch as plain PyTorch and as compiled, and print each gradient's error with a verdict.

    It checks a new edit or an untested card. The model is left as it was. The run in fp32 takes several times the
    memory of a compiled pass, so give it a few thousand tokens.
    """
    verdict = judge(model, args, kwargs)
    print(verdict)
    return verdict


def judge(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    runner = models.runner_of(model)
    plain = copy.deepcopy(runner.model)
    notes = []
    if _fill_zero_matrices(plain):
        notes.append("Matrices of zeros were given random values, since they would hide the gradients before them.")
    start = copy.deepcopy(plain.state_dict())
    least_limit = _FP8_LIMIT if runner.choices.fp8 else _FP32_LIMIT
    devices = [runner.device] if runner.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.enable_grad():
        before = _random_state(runner.device)
        _results_from(start, plain, args, kwargs)
        if not torch.equal(before, _random_state(runner.device)):
            notes.append("The model draws random numbers, so it ran in eval mode.")
            plain.eval()
        wide = copy.deepcopy(plain)
        widen(wide)
        compiled = models.compile(plain, **asdict(runner.choices))
        for _ in range(EAGER_PASSES if devices else 0):  # so that the next is replayed
            _results_from(start, compiled, args, kwargs)

        def three_runs(state: Tensors) -> tuple[Tensors, Tensors, Tensors]:
            found = _results_from(state, compiled, args, kwargs)
            return found, _results_from(state, plain, args, kwargs), _exact_results(state, wide, args, kwargs)

        runs = three_runs(start)
        errors = _errors(*runs, least_limit)
        for seed in range(1, _MOST_DRAWS):
            if [name for name, error in errors.items() if not error.passes] != [_SMALL]:
                break
            for results, more in zip(runs, three_runs(_nudged(start, plain, seed)), strict=True):
                results[_SMALL] = torch.cat([results[_SMALL], more[_SMALL]])
            errors = _errors(*runs, least_limit)
    return Verdict(errors, tuple(notes))


def _results_from(state: Tensors, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensors:
    model.load_state_dict(state)
    torch.clear_autocast_cache()  # The caller's autocast would hand one run the casts of another.
    return _results_of_pass(model, args, kwargs)


def _exact_results(state: Tensors, wide: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensors:
    inputs = compat.map_only(Tensor, _widened, (args, kwargs))
    with InFP32():
        try:  # Buffers keep their type if they can, since a model may insist on that of a table.
            return _results_from(state, wide, *inputs)
        except RuntimeError:
            return _results_from(state, wide.float(), *inputs)


def _nudged(state: Tensors, model: nn.Module, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    nudged = dict(state)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        factors = 1 + _NUDGE * torch.randn(parameter.shape, generator=generator)
        nudged[name] = state[name] * factors.to(state[name])
    return nudged


def _fill_zero_matrices(model: nn.Module) -> bool:
    generator = torch.Generator().manual_seed(0)
    zeros = [parameter for parameter in model.parameters() if parameter.ndim > 1 and not parameter.any()]
    for matrix in zeros:
        matrix.detach().copy_(torch.randn(matrix.shape, generator=generator) * 0.5 * matrix.size(-1) ** -0.5)
    return bool(zeros)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _results_of_pass(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensors:
    """The output and each gradient, in fp32 on the CPU. Backward starts at the losses, or else at every output."""
    args, kwargs = compat.map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    outputs = [output for output in tensors_of(model(*args, **kwargs)) if output.requires_grad]
    if not outputs:
        raise ValueError("verify needs a model whose output depends on a parameter that is not frozen")
    ends = [output for output in outputs if output.numel() == 1] or outputs
    generator = torch.Generator().manual_seed(0)
    signs = [2 * torch.randint(2, end.shape, generator=generator).to(end) - 1 for end in ends]
    torch.autograd.backward(ends, signs)
    results = {_OUTPUT: torch.cat([_flat(end) for end in ends])} | take_gradients(model)
    return {name: values.cpu() for name, values in results.items()}


def take_gradients(model: nn.Module) -> Tensors:
    """Flat and in fp32, with those of the small parameters as one. The model is left with none."""
    gradients = {}
    small = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = _flat(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            if len(grad) < _SMALL_NUMEL:
                small.append(grad)
            else:
                gradients[name] = grad
    model.zero_grad()
    return gradients | {_SMALL: torch.cat(small)} if small else gradients


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().flatten().to(torch.float32, copy=True)


def _errors(found: Tensors, expected: Tensors, exact: Tensors, least_limit: float) -> dict[str, Error]:
    typical = statistics.median(_size(grad) for name, grad in exact.items() if name != _OUTPUT)
    errors = {}
    for name, truth in exact.items():
        size = max(_size(truth), _NEGLIGIBLE * typical, torch.finfo(torch.float32).tiny)
        plain = _size(expected[name] - truth) / size
        errors[name] = Error(_size(found[name] - truth) / size, plain, max(least_limit, _ROUNDING_MARGIN * plain))
    # A loss is one value, whose plain error may be next to nothing by chance.
    usual_limit = statistics.median(error.limit for error in errors.values())
    errors[_OUTPUT] = errors[_OUTPUT]._replace(limit=max(errors[_OUTPUT].limit, usual_limit))
    return errors


def _size(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()


def _is_narrow(value: object) -> bool:
    return value is torch.bfloat16 or value is torch.float16


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor.dtype) else tensor


def widen(model: nn.Module) -> None:
    """Casts its 16-bit parameters to fp32, and leaves its buffers alone."""
    for parameter in model.parameters():
        parameter.data = _widened(parameter.data)


class InFP32(compat.TorchDispatchMode):
    """Whatever is asked for in a 16-bit type, by a cast or by autocast, is made in fp32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        wide = {name: torch.float32 if _is_narrow(value) else value for name, value in (kwargs or {}).items()}
        return func(*args, **wide)
