"""What optimizers need around their mathematics: a share of the work for each rank, and every parameter's gradient."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedrun import ranks
from speedrun.errors import Refusal

Group = dict[str, Any]


class Sharded(Optimizer):
    """Matrices of one shape form a group, and each rank holds the state of its share of each group.

    Whatever a subclass keeps in `self.state[matrix]` for its own matrices is saved, and resumes on any number of ranks.
    """

    def __init__(self, matrices: Iterable[tuple[str, Tensor]], defaults: dict[str, Any]) -> None:
        by_shape: dict[torch.Size, list[tuple[str, Tensor]]] = {}
        for name, matrix in matrices:
            if matrix.ndim != 2:
                raise Refusal(f"{name} is not a matrix, but {type(self).__name__} holds it; edit build_optimizers")
            by_shape.setdefault(matrix.shape, []).append((name, matrix))
        super().__init__([{"params": named} for named in by_shape.values()], defaults)

    @staticmethod
    def mine(group: Group) -> list[Tensor]:
        return group["params"][ranks.share(len(group["params"]))]

    def my_gradients(self, group: Group) -> Tensor:
        """A new stack, which is empty if the group has nothing for this rank."""
        mine = [torch.zeros_like(matrix) if matrix.grad is None else matrix.grad for matrix in self.mine(group)]
        return torch.stack(mine) if mine else group["params"][0].new_empty(0, *group["params"][0].shape)

    def my_state(self, group: Group, key: str) -> list[Tensor]:
        """A tensor for each of this rank's matrices, which starts as zeros of its shape."""
        for matrix in self.mine(group):
            if key not in self.state[matrix]:
                self.state[matrix][key] = torch.zeros_like(matrix)
        return [self.state[matrix][key] for matrix in self.mine(group)]

    def apply(self, group: Group, my_updates: Tensor, step_size: float, decay: float) -> None:
        """Gather every rank's updates, then shrink each matrix and subtract its own. A frozen one stays as it is."""
        updates = ranks.gather_stack(my_updates, len(group["params"])).unbind()
        if live := [index for index, matrix in enumerate(group["params"]) if matrix.grad is not None]:
            matrices = [group["params"][index] for index in live]
            torch._foreach_mul_(matrices, 1 - decay)
            torch._foreach_add_(matrices, [updates[index] for index in live], alpha=-step_size)

    def state_dict(self) -> dict[str, Any]:
        """The state of all ranks, so all must call it."""
        result = super().state_dict()
        theirs = self._of_other_ranks(result)
        mine = {index: state for index, state in result["state"].items() if index not in theirs}
        return result | {"state": {key: state for part in ranks.gather_objects(mine) for key, state in part.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        theirs = self._of_other_ranks(state_dict)
        mine = {index: state for index, state in state_dict["state"].items() if index not in theirs}
        super().load_state_dict(state_dict | {"state": mine})

    def _of_other_ranks(self, state_dict: dict[str, Any]) -> set[int]:
        return {index for group in state_dict["param_groups"] for index in {*group["params"]} - {*self.mine(group)}}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_one_optimizer_each(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    held = Counter(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
    named = dict(model.named_parameters())
    if missing := [name for name, parameter in named.items() if parameter.requires_grad and not held[parameter]]:
        raise Refusal(
            f"no optimizer holds {', '.join(missing)}; add each in build_optimizers, or set its requires_grad to False"
        )
    if twice := [name for name, parameter in named.items() if held[parameter] > 1]:
        raise Refusal(f"the optimizers hold {', '.join(twice)} more than once; list each once in build_optimizers")
    if strays := held.keys() - set(named.values()):
        raise Refusal(
            f"an optimizer holds a tensor of shape {list(strays.pop().shape)} that is not among the model's "
            "parameters, so it would be neither summed over ranks nor saved; make it an nn.Parameter of a module"
        )


def fill_gradients(optimizer: Optimizer) -> None:
    """A parameter that took no part in a step has a gradient of zero, unless it is frozen.

    Skipping it instead would need the host to learn whether any other rank had used it.
    """
    for parameter in parameters_of(optimizer):
        if parameter.grad is None and parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)


def gradient_norm(model: nn.Module) -> Tensor:
    """One type at a time, since stacking norms of mixed types takes a copy on the GPU for each."""
    by_type: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_type[parameter.grad.dtype].append(parameter.grad)
    norms = [nn.utils.get_total_norm(gradients).float() for gradients in by_type.values()]
    return nn.utils.get_total_norm(norms)
