"""Send a run's settings, code and rows to wandb. Whatever goes wrong there is reported once, and training goes on."""

import math
import os
import secrets
import shlex
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from speedrun.analysis.runs import recipe_of
from speedrun.errors import one_line
from speedrun.logs.logfile import digest, digests
from speedrun.logs.metrics import read_metrics
from speedrun.snapshot import Source

FINISH_SECONDS = 30  # by default, wandb waits for a failing server without end
JOB_TYPE_CHARS, NAME_CHARS = 64, 128  # the server refuses more
# The group or the data say these, so they would only lengthen an arm's name.
UNNAMED = set(
    "num_layers model_dim batch_tokens vocab_size seq_len train_files val_files val_tokens repeat_data".split()
)


def _id_from_agent() -> str | None:
    return os.getenv("WANDB_RUN_ID") if os.getenv("WANDB_SWEEP_ID") else None


def new_id() -> str:
    return _id_from_agent() or secrets.token_hex(8)


def under_agent(settings: Any) -> Any:
    """train_gpt's settings. An agent gives all its runs one out_dir, waits for their curves, and may requeue one."""
    if not (run_id := _id_from_agent()):
        return settings
    return replace(settings, out_dir=os.path.join(settings.out_dir, run_id), wandb=settings.wandb or True, resume=True)


def arm_of(settings: Any, source: Source) -> str:
    """A name that runs share if they differ only in seed: their cache, what is not the default, and a digest of all."""
    recipe = recipe_of(asdict(settings), digests(source))
    named = (name for name in recipe_of(asdict(settings), {}) if name not in {*UNNAMED, "ffn_cache"})
    changed = [f"{name}={recipe[name]}" for name in named if recipe[name] != getattr(type(settings), name, None)]
    return " ".join([settings.ffn_cache, *changed, digest(ascii(sorted(recipe.items())))[:6]])


class WandbRun:
    def __init__(
        self,
        settings: dict[str, Any],
        run_id: str,
        name: str,
        say: Callable[[str], None],
        arm: str = "",
        source: Source | None = None,
    ) -> None:
        self._say, self._steps = say, settings["steps"]
        self._run: Any = None
        self._failed = False
        self._seen: dict[str, list[float]] = {"val_loss": [], "step_ms": [], "peak_mib": []}
        if not settings["wandb"]:
            return
        folder = Path(settings["out_dir"])
        if name == f"seed{settings['seed']}":  # a sweep's trial
            name = f"{folder.resolve().parent.name}/{name}"
        with self._tolerating_failure():
            import wandb

            # By default, runs share a group when the model and the batch are the same.
            group = settings["wandb_group"] or "{num_layers}x{model_dim}-{batch_tokens}".format(**settings)
            patience = float(os.getenv("WANDB_FINISH_TIMEOUT", FINISH_SECONDS))
            self._run = wandb.init(
                project=None if _id_from_agent() else settings["wandb_project"],  # an agent has chosen these two
                id=None if _id_from_agent() else run_id,
                group=group,
                job_type=(arm if len(arm) <= JOB_TYPE_CHARS else f"{arm[: JOB_TYPE_CHARS - 10]}... {arm[-6:]}") or None,
                name=name[-NAME_CHARS:],
                resume="allow",
                reinit="finish_previous",  # or a sweep's next trial could get this one's run
                mode=None if settings["wandb"] is True else settings["wandb"],
                dir=settings["out_dir"],
                config={"arm": arm} | settings,
                allow_val_change=True,
                save_code=False,  # it would take the script as it is on disk by now
                settings=wandb.Settings(
                    console="off", quiet=True, login_timeout=60, finish_timeout=patience, finish_timeout_raises=True
                ),
            )
            # wandb drops a row whose own step goes backwards, as it does after a resume, so ours is a metric.
            self._run.define_metric("step")
            self._run.define_metric("*", step_metric="step")
            for row in read_metrics(folder / "metrics.jsonl") if (folder / "metrics.jsonl").exists() else ():
                self._remember(row)
            if source and not self._run.settings.disable_code:
                self._save_code(source)

    def log(self, row: dict[str, Any]) -> None:
        if self._run is None or self._failed:
            return
        by_layer = {f"nonzero/layer_{layer}": share for layer, share in enumerate(row.get("nonzero_by_layer", ()))}
        with self._tolerating_failure():
            self._run.log({key: value for key, value in row.items() if key != "nonzero_by_layer"} | by_layer)
            self._remember(row)
            if "val_loss" in row:  # off the clock, and a run that is killed later still has its summary
                self._run.summary.update(self._summary(row))

    def finish(self, failed: bool, stopped: bool = False) -> None:
        """wandb takes exit code 0 as success, and requeues a sweep's run only if it was marked and has another."""
        if self._run is None:
            return
        with self._tolerating_failure():
            folder = shlex.quote(self._run.settings.sync_dir)
            if stopped:
                self._run.mark_preempting()
            try:
                self._run.finish(exit_code=int(failed or stopped))
            except TimeoutError:
                cure = f"wandb sync --no-skip-online {folder}"
                self._say(f"warning: wandb did not take all of the run in time; send the rest with: {cure}")
            else:
                if self._run.settings.mode == "offline":
                    self._say(f"wandb was offline; send the run with: wandb sync {folder}")

    def _remember(self, row: dict[str, Any]) -> None:
        for name in self._seen.keys() & row.keys():
            if row[name] is not None and math.isfinite(row[name]):
                self._seen[name].append(row[name])

    def _summary(self, validation: dict[str, Any]) -> dict[str, float]:
        figures = {"best_val_loss": min(self._seen["val_loss"], default=math.nan)}
        if validation["step"] == self._steps:
            figures["final_val_loss"] = validation["val_loss"]
        if self._seen["step_ms"]:
            figures["median_step_ms"] = statistics.median(self._seen["step_ms"])
        if self._seen["peak_mib"]:
            figures["max_peak_mib"] = max(self._seen["peak_mib"])
        return figures

    def _save_code(self, source: Source) -> None:
        """As files. An artifact would not travel with an offline run, and finish_timeout does not end its upload."""
        for name, text in source.items():
            path = Path(self._run.dir, "code", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            self._run.save(path, base_path=self._run.dir, policy="now", glob=False)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                self._say(f"warning: wandb failed, and the run goes on without it: {one_line(error) or repr(error)}")
            self._failed = True
