"""Train with Modded-NanoGPT's whole script twice: as it is, and with bitsparse.compile on its compile line."""

import operator
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import compiling, gpt, plot, processes, upstream
from benchmarks.processes import Link
from benchmarks.record import Record
from speedrun.config import read_settings, setting
from speedrun.data import batches, fineweb
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import memory

_VALIDATION = re.compile(r"^step:(\d+)/\d+ val_loss:(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Settings(processes.Settings):
    train_files: str = setting(fineweb.TRAIN_FILES, "glob of training shards")
    val_files: str = setting(fineweb.VAL_FILES, "glob of validation shards, of which the script reads the first")
    steps: int = setting(300, "optimizer steps", least=1)
    batch_tokens: int = setting(65536, "tokens in a step, a multiple of the script's microbatch", least=1)
    val_tokens: int = setting(1048576, "tokens in a validation, a multiple of the script's microbatch", least=1)
    seed: int = setting(0, "seed of both runs' initial weights; the script sets none", least=0, most=2**63 - 1)
    out_dir: str = setting("records/drop_in", "folder of the record")


def run_arm(arm: str, script: Path, seed: int, link: Link) -> None:
    torch.manual_seed(seed)
    with compiling.forgetting_tuning():
        printed, variables = upstream.run(script)
    curve = [{"step": int(step), "val_loss": float(loss)} for step, loss in _VALIDATION.findall(printed)]
    if not curve:
        raise Refusal("the script printed no validation loss")
    link.reply({"val_loss": curve[-1]["val_loss"], "curve": curve})
    link.reply(gpt.pieces_of(variables["model"]) if arm == "bitsparse" else {})


def draw(results: plot.Results) -> Figure:
    figure, (curves, last) = plot.panels(results, "Modded-NanoGPT's script, with its compile line changed", 2)
    points = [{"arm": row["arm"], **point} for row in results["rows"] for point in row.get("curve", [])[1:]]
    plot.lines(curves, points, "step", "val_loss", title="Validation loss", xlabel="step")
    plot.bars(last, results["rows"], "val_loss", "Last validation loss", 4)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    memory.configure_allocator()
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        sizes = {"train_steps": settings.steps, "batch_size": settings.batch_tokens, "val_tokens": settings.val_tokens}
        original = upstream.read(settings.clone).assigning(sizes)
        scripts = {"original": original, "bitsparse": original.with_bitsparse()}
        fineweb.fetch_needed(settings.train_files, settings.val_files, settings.steps, settings.batch_tokens)
        batches.plan_batches(settings.train_files, settings.batch_tokens, settings.steps)  # refuses too little text
        with (
            Record("drop_in", settings, draw, argv) as record,
            tempfile.TemporaryDirectory() as folder,
            processes.Arms(record, settings.arm_timeout) as arms,
        ):
            record.results["script_sha256"] = original.sha256
            record.note("Both runs start from one seed. They share the GPU, so neither is timed.")
            for arm, script in scripts.items():
                installed = script.install(Path(folder, arm), settings.train_files, settings.val_files, settings.steps)
                arms.start(arm, partial(run_arm, arm, installed, settings.seed))
            arms.ask_each()
            arms.compare("val_loss", "original", "gap", operator.sub)
            arms.ask_each("describe")


if __name__ == "__main__":
    main()
