"""What happens before the first step, off the clock: verifying, fitting, compiling, and saying what came of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitsparse.compiler import models, reporting, verifying
from speedrun import ranks, validation
from speedrun.errors import Refusal
from speedrun.hardware import fitting, memory
from speedrun.logs import report
from speedrun.logs.runlog import RunLog
from speedrun.settings import RunSettings

ForwardBackward = Callable[..., Tensor]  # of the model, the inputs and the targets. It returns the summed loss

_TOKENS_TO_VERIFY = 4096
_LEAST_SHARE_OF_A_SUM = 0.25  # a training loss below this share of the summed cross-entropy is taken for a mean


class WarmUp(NamedTuple):
    microbatch_rows: int
    kept_bytes: int  # for backward by one microbatch, on a CPU


def warm_up(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    settings: RunSettings,
    forward_backward: ForwardBackward,
    val: Tensor,
    log: RunLog,
) -> WarmUp:
    """Its passes run on rows of `val`, and leave no gradients."""
    runner = models.runner_of(model)

    def microbatch(rows: int) -> tuple[Tensor, Tensor]:
        inputs, targets = val[:, torch.arange(rows) % val.size(1)].contiguous().to(runner.device)
        return inputs, targets

    def run_pass(rows: int) -> Tensor:
        return forward_backward(model, *microbatch(rows))

    def validate(rows: int) -> float:
        return validation.first_pass(model, val, rows)

    if settings.verify:
        _verify(model, microbatch(max(1, _TOKENS_TO_VERIFY // settings.seq_len)), log)
    fitted, needed_bytes = fitting.fit(model, optimizers, settings, run_pass, validate)
    rows = fitted.microbatch_seqs
    loss_per_token = run_pass(rows).item() / (rows * settings.seq_len)
    model.zero_grad()

    lines = report.size(model, settings, fitted, needed_bytes) + report.holders(model, optimizers)
    lines += reporting.describe(runner)
    if abs(loss_per_token) < _LEAST_SHARE_OF_A_SUM * validate(rows):
        lines.append(
            "warning: the training loss is not a sum over tokens, so train_loss is too small and the gradients "
            'depend on the microbatch; give cross_entropy reduction="sum". val_loss is not affected.'
        )
    log.say("\n".join(lines))
    log.note(
        parameters=report.count_parameters(model),
        microbatch_rows=rows,
        attention_cache=fitted.attention_cache,
        replay=fitted.replay,
    )
    kept_bytes = 0 if needed_bytes else memory.kept_for_backward(lambda: model(*microbatch(rows)))
    return WarmUp(rows, kept_bytes)


def _verify(model: nn.Module, microbatch: tuple[Tensor, Tensor], log: RunLog) -> None:
    """Each rank checks its own card."""
    verdict = verifying.judge(model, microbatch, {})
    log.say(str(verdict))
    failures = (ranks.gather([not verdict])[:, 0]).nonzero().flatten().tolist()
    if failures:
        raise Refusal(
            f"on rank {failures[0]}, the compiled model's gradients differ from plain PyTorch's; "
            "train with --lean false --ffn_cache dense, and please report this with the log"
        )
