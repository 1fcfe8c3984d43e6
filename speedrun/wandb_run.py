"""Send a run's rows to wandb. Whatever goes wrong there is reported once, and training goes on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from speedrun.errors import one_line


def under_agent(settings: Any) -> Any:
    """train_gpt's settings. A wandb agent gives all its runs one out_dir and waits for their curves, so see to both."""
    if not (os.getenv("WANDB_SWEEP_ID") and (run_id := os.getenv("WANDB_RUN_ID"))):
        return settings
    return replace(settings, out_dir=os.path.join(settings.out_dir, run_id), wandb=settings.wandb or True)


class WandbRun:
    def __init__(self, settings: dict[str, Any], run_id: str, name: str, say: Callable[[str], None]) -> None:
        self._say = say
        self._run: Any = None
        if not settings["wandb"]:
            return
        with self._tolerating_failure():
            import wandb

            # By default, runs share a group when the model and the batch are the same.
            group = settings["wandb_group"] or "{num_layers}x{model_dim}-{batch_tokens}".format(**settings)
            self._run = wandb.init(
                project=settings["wandb_project"],
                group=group,
                name=name,
                id=run_id,
                resume="allow",
                mode=None if settings["wandb"] is True else settings["wandb"],
                dir=settings["out_dir"],
                config=settings,
                allow_val_change=True,
                settings=wandb.Settings(console="off", quiet=True, login_timeout=60),
            )
            # wandb drops a row whose own step goes backwards, as it does after a resume, so ours is a metric.
            self._run.define_metric("step")
            self._run.define_metric("*", step_metric="step")

    def log(self, row: dict[str, Any]) -> None:
        if self._run is not None:
            by_layer = {f"nonzero/layer_{layer}": share for layer, share in enumerate(row.get("nonzero_by_layer", ()))}
            with self._tolerating_failure():
                self._run.log({key: value for key, value in row.items() if key != "nonzero_by_layer"} | by_layer)

    def finish(self, failed: bool) -> None:
        if self._run is not None:
            with self._tolerating_failure():
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            self._say(f"warning: wandb failed, and the run goes on without it: {one_line(error)}")
