"""Peak memory against tokens on the Nemotron-H-8B architecture from transformers, through `bitsparse.patch`.

The paper's protocol: one sequence, forward and backward, each weight gradient dropped as it arrives, no optimizer.
`dense` is the model as it comes, `bitsparse` is patched, `checkpoint` recomputes the MLPs, and `one_tensor` keeps one
dense hidden tensor for each where `dense` keeps two. Pass --checkpoint for real weights; the default ones are random.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, get_args
from unittest import mock

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import footprint, mamba_scan, nemotron_model, plot, timer
from benchmarks.record import Record, own_device
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, exit_on_refusal

Arm = Literal["dense", "bitsparse", "checkpoint", "one_tensor"]

PAPER_MIB_PER_TOKEN = {"dense": 2.719, "bitsparse": 1.894, "checkpoint": 1.73}


@dataclass
class Settings(nemotron_model.Shape):
    checkpoint: str = setting("", "hub name or folder of a real Nemotron-H, which then decides the sizes above")
    text: str = setting("", "UTF-8 file for a real checkpoint to read; by default Python's language reference")
    lengths: list[int] = field(default_factory=lambda: [2500, 5000, 7500], metadata={"help": "tokens of the sequence"})
    arms: list[Arm] = field(default_factory=lambda: list(get_args(Arm)), metadata={"help": "the arms to measure"})
    repeats: int = setting(2, "timed rounds, at the longest length that every arm can run", least=1)
    out_dir: str = setting("records/nemotron", "where the record goes")

    def __post_init__(self) -> None:
        super().__post_init__()
        nemotron_model.check_lengths(self.lengths)
        if not self.arms:
            raise Refusal(f"arms is empty; list some of {', '.join(get_args(Arm))}")
        if self.text and not self.checkpoint:
            raise Refusal("random weights read random tokens; pass --checkpoint as well as --text")


def load_checkpoint(settings: Settings, device: torch.device) -> tuple[Any, Tensor]:
    """The model, and text in its own tokens."""
    transformers = nemotron_model.import_transformers()
    kind = transformers.AutoConfig.from_pretrained(settings.checkpoint, trust_remote_code=False).model_type
    if kind != "nemotron_h":
        raise Refusal(f"{settings.checkpoint} is a {kind} model; name a Nemotron-H")
    try:
        text = Path(settings.text).read_text(encoding="utf-8-sig") if settings.text else "\n".join(topics.values())
    except UnicodeDecodeError:
        raise Refusal(f"{settings.text} is not UTF-8; save it as UTF-8") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.checkpoint, trust_remote_code=False)
    ids = tokenizer(text, verbose=False).input_ids[: max(settings.lengths)]
    if len(ids) < max(settings.lengths):
        raise Refusal(f"the text has only {len(ids)} tokens; pass a longer --text or shorter --lengths")
    model = transformers.NemotronHForCausalLM.from_pretrained(settings.checkpoint, dtype=torch.bfloat16)
    if not nemotron_model.mlps(model):
        raise Refusal(f"{settings.checkpoint} has experts in place of MLP layers; name a model such as the 8B")
    return model.to(device).train(), torch.tensor([ids], device=device)


def follow_protocol(model: Any) -> None:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    for layer in model.model.layers:
        layer.gradient_checkpointing = layer.block_type == "linear_attention"
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))


def step(model: Any, ids: Tensor) -> None:
    nemotron_model.loss_of(model, ids).backward()


def memory(model: Any, ids: Tensor, first: bool) -> dict[str, Any]:
    if first:  # An arena that has settled at one length scales itself to the others.
        nemotron_model.settle(lambda: step(model, ids), ids.device)
    peak = footprint.peak_mib(lambda: step(model, ids), ids.device, model.parameters())
    return {"peak_mib": peak, "reserved_mib": footprint.reserved_mib(ids.device)}


def measure(record: Record, settings: Settings, model: Any, ids: Tensor) -> None:
    follow_protocol(model)
    lengths = sorted(set(settings.lengths))
    share = footprint.unless_out_of_memory(lambda: nemotron_model.nonzero_share(model, ids[:, : lengths[0]]))
    models = {arm: nemotron_model.arm_of(model, arm) for arm in settings.arms}
    for arm, own in models.items():
        rows: list[plot.Row] = []
        for tokens in lengths:
            row = {"arm": arm, "tokens": tokens, "nonzero_share": share}
            figures = footprint.unless_out_of_memory(functools.partial(memory, own, ids[:, :tokens], not rows))
            if figures and arm == "bitsparse":
                figures |= nemotron_model.arena_use(own) | {"kernels": nemotron_model.kernels(model, tokens)}
            rows.append(record.add(row | (figures or {"out_of_memory": True})))
        paper = {"paper_mib_per_token": PAPER_MIB_PER_TOKEN[arm]} if arm in PAPER_MIB_PER_TOKEN else {}
        record.add({"arm": arm, **footprint.fit(rows), **paper})

    fitting = [tokens for tokens in lengths if not plot.select(record.rows, tokens=tokens, out_of_memory=True)]
    if fitting:
        steps = {arm: functools.partial(step, own, ids[:, : fitting[-1]]) for arm, own in models.items()}
        times = footprint.unless_out_of_memory(lambda: timer.in_turns(steps, ids.device, settings.repeats)) or {}
        for arm, time in times.items():
            record.amend(plot.select(record.rows, arm=arm, tokens=fitting[-1])[0], time)


def draw(results: plot.Results) -> Figure:
    settings, rows = results["settings"], results["rows"]
    weights = settings["checkpoint"] or "random weights"
    if share := rows[0].get("nonzero_share"):
        weights += f", {share:.0%} nonzero"
    figure, (peak, slope, time) = plot.panels(results, f"Nemotron-H, {weights}, Mamba layers checkpointed", columns=3)
    plot.lines(peak, rows, "tokens", "peak_mib", title="Peak, arena included", xlabel="tokens", ylabel="MiB")
    slopes = []
    for row in plot.select(rows, tokens=None):
        slopes += [row, {"arm": f"{row['arm']} (paper)", "mib_per_token": row.get("paper_mib_per_token")}]
    plot.bars(slope, [row for row in slopes if row.get("mib_per_token")], "mib_per_token", "MiB per token", 3)
    timed = [row for row in rows if "ms" in row]
    length = f"{timed[0]['tokens']:,} tokens: " if timed else ""
    plot.bars(time, timed, "ms", f"{length}forward and backward, ms", baseline="dense")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_refusal():
        settings = read_settings(Settings, argv)
        modeling = inspect.getmodule(nemotron_model.import_transformers().NemotronHForCausalLM)
        with (
            Record("nemotron", settings, draw, argv) as record,
            mock.patch.object(modeling, "mamba2_chunk_scan", mamba_scan.chunk_scan),
        ):
            if settings.checkpoint:
                model, ids = load_checkpoint(settings, own_device())
                record.note(f"The weights of {settings.checkpoint}, on {settings.text or 'the Python reference'}.")
            else:
                model = nemotron_model.build(settings, own_device())
                ids = nemotron_model.random_tokens(model, 1, max(settings.lengths))
                record.note(f"Random weights, made about {settings.density:.0%} nonzero, and random tokens.")
            kernels = "mamba-ssm's kernels" if find_spec("mamba_ssm") else "the scan of benchmarks/mamba_scan.py"
            record.note(f"In every arm the Mamba layers are checkpointed, and run on {kernels}.")
            record.note("bf16, eager, with transformers' own norms and loss. A row without tokens is an arm's fit.")
            measure(record, settings, model, ids)


if __name__ == "__main__":
    main()
