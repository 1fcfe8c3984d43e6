"""Measures a model on the validation rows, through its `trunk` and its `logits`.

`loss` and `forward` are not called, so nothing that they add for training can reach `val_loss`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitsparse.compiler import models
from speedrun import ranks
from speedrun.errors import Refusal

_IGNORED = -100  # the target that cross_entropy leaves out
_RELUS = {torch.relu, torch.relu_, F.relu, F.relu_, Tensor.relu, Tensor.relu_}
_ROWS_FOR_SHARES = 4


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients, and afterwards each module's own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _cross_entropy(model: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    logits = model.logits(model.trunk(tokens))
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


def _pass_rows(val: Tensor, most_rows: int) -> int:
    return min(most_rows, -(-val.size(1) // ranks.count()))


def _summed_loss(model: nn.Module, part: Tensor, rows: int) -> Tensor:
    """Of `part`, which is [2, up to rows, seq_len]. It is filled up to `rows`, so that one trace serves every pass."""
    runner = models.runner_of(model)
    filled = part[:, torch.arange(rows) % part.size(1)].contiguous()
    filled[1, part.size(1) :] = _IGNORED
    tokens, targets = filled.to(runner.device)
    with inference(model):
        return runner.call(_cross_entropy, tokens, targets)


def first_pass(model: nn.Module, val: Tensor, most_rows: int) -> float:
    """The mean loss of one pass, on every rank. It takes the memory of any other, and compiles what they need."""
    rows = _pass_rows(val, most_rows)
    try:
        return _summed_loss(model, val[:, :rows], rows).item() / val[0, :rows].numel()
    except (TypeError, AttributeError) as error:
        raise Refusal(
            f"validation needs model.logits(model.trunk(tokens)) to give the logits, but that fails ({error}); "
            "keep those two methods so, and add what only training needs in loss or forward"
        ) from error


def mean_loss(model: nn.Module, val: Tensor, most_rows: int, must_stop: Callable[[], bool]) -> float | None:
    """Over all of `val`, which the ranks share. It is None if `must_stop` said so on any rank."""
    rows = _pass_rows(val, most_rows)
    total = torch.zeros((), dtype=torch.float64, device=models.runner_of(model).device)
    is_cut_short = False
    for part in val[:, ranks.share(val.size(1))].split(rows, dim=1):
        is_cut_short = must_stop()
        if part.numel() and not is_cut_short:
            total += _summed_loss(model, part, rows)
    loss, ranks_cut_short = ranks.gather([total.item(), is_cut_short]).sum(0).tolist()
    return None if ranks_cut_short else loss / val[0].numel()


@contextmanager
def using_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Copies these over the model's tensors of the same names. Its own wait on the CPU, and come back afterwards."""
    own = model.state_dict()
    for name, tensor in weights.items():
        if name not in own:
            raise Refusal("cannot validate on these weights: give them by the names in model.state_dict()")
        if tensor.shape != own[name].shape:
            raise Refusal(f"cannot validate on these weights: {name} must have the shape {list(own[name].shape)}")
    before = {name: own[name].to("cpu", copy=True) for name in weights}
    try:
        for name, tensor in weights.items():
            own[name].copy_(tensor.detach())
        yield
    finally:
        for name, tensor in before.items():
            own[name].copy_(tensor)


class _CountingNonzeros(TorchFunctionMode):
    """Notes how many results of each ReLU are not zero, and how many there are."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _RELUS:
            self.counts.append((result.count_nonzero(), result.numel()))
        return result


def nonzero_shares(model: Any, val: Tensor) -> list[float]:
    """For each ReLU that the trunk runs, the share of its results that is not zero on the first rows of `val`."""
    device = next(model.parameters()).device
    nonzeros: dict[int, int] = {}
    totals: dict[int, int] = {}
    for tokens in val[0, :_ROWS_FOR_SHARES].to(device):
        with inference(model), _CountingNonzeros() as counting:
            model.trunk(tokens[None])
        for place, (nonzero, total) in enumerate(counting.counts):
            nonzeros[place] = nonzeros.get(place, 0) + int(nonzero)
            totals[place] = totals.get(place, 0) + total
    return [nonzeros[place] / total for place, total in totals.items() if total]
