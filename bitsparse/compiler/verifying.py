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

OUTPUT = "(the output)"
_SMALL = "(small parameters)"
_SMALL_NUMEL = 64  # The rounding error of fewer values is too much a matter of chance, so these are judged together.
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

    def results_of(candidate: nn.Module, inputs: Any = (args, kwargs)) -> dict[str, Tensor]:
        candidate.load_state_dict(start)
        torch.clear_autocast_cache()  # The caller's autocast would hand one run the casts of another.
        return results_of_pass(candidate, *inputs)

    devices = [runner.device] if runner.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.enable_grad():
        before = _random_state(runner.device)
        expected = results_of(plain)
        if not torch.equal(before, _random_state(runner.device)):
            notes.append("The model draws random numbers, so it ran in eval mode.")
            expected = results_of(plain.eval())
        compiled = models.compile(plain, **asdict(runner.choices))
        for _ in range(EAGER_PASSES + 1 if devices else 1):  # so that the last is replayed
            found = results_of(compiled)
        del compiled
        wide_inputs = compat.map_only(Tensor, _widened, (args, kwargs))
        widen(plain)
        with InFP32():
            try:  # Buffers keep their type if they can, since a model may insist on that of a table.
                exact = results_of(plain, wide_inputs)
            except RuntimeError:
                exact = results_of(plain.float(), wide_inputs)
    least_limit = _FP8_LIMIT if runner.choices.fp8 else _FP32_LIMIT
    return Verdict(_errors(found, expected, exact, least_limit), tuple(notes))


def _fill_zero_matrices(model: nn.Module) -> bool:
    generator = torch.Generator().manual_seed(0)
    zeros = [parameter for parameter in model.parameters() if parameter.ndim > 1 and not parameter.any()]
    for matrix in zeros:
        matrix.detach().copy_(torch.randn(matrix.shape, generator=generator) * 0.5 * matrix.size(-1) ** -0.5)
    return bool(zeros)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def results_of_pass(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The output and each gradient, in fp32 on the CPU. Backward starts at the losses, or else at every output."""
    args, kwargs = compat.map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    outputs = [output for output in tensors_of(model(*args, **kwargs)) if output.requires_grad]
    if not outputs:
        raise ValueError("verify needs a model whose output depends on a parameter that is not frozen")
    ends = [output for output in outputs if output.numel() == 1] or outputs
    generator = torch.Generator().manual_seed(0)
    signs = [2 * torch.randint(2, end.shape, generator=generator).to(end) - 1 for end in ends]
    torch.autograd.backward(ends, signs)
    results = {OUTPUT: torch.cat([_flat(end) for end in ends])}
    small = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = _flat(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            if len(grad) < _SMALL_NUMEL:
                small.append(grad)
            else:
                results[name] = grad
    model.zero_grad()
    return results | {_SMALL: torch.cat(small)} if small else results


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().flatten().to("cpu", torch.float32, copy=True)


def _errors(
    found: dict[str, Tensor], expected: dict[str, Tensor], exact: dict[str, Tensor], least_limit: float
) -> dict[str, Error]:
    typical = statistics.median(_size(grad) for name, grad in exact.items() if name != OUTPUT)
    errors = {}
    for name, truth in exact.items():
        size = max(_size(truth), _NEGLIGIBLE * typical, torch.finfo(torch.float32).tiny)
        plain = _size(expected[name] - truth) / size
        errors[name] = Error(_size(found[name] - truth) / size, plain, max(least_limit, _ROUNDING_MARGIN * plain))
    # A loss is one value, whose plain error may be next to nothing by chance.
    usual_limit = statistics.median(error.limit for error in errors.values())
    errors[OUTPUT] = errors[OUTPUT]._replace(limit=max(errors[OUTPUT].limit, usual_limit))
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
