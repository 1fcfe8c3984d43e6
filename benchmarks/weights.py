"""Trained weights in a file, for experiments whose arms are processes. The first command to need them trains them."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks import compiling, gpt, processes
from speedrun.config import setting
from speedrun.errors import Refusal
from speedrun.paths import user_path
from speedrun.state import checkpoints


@dataclass(frozen=True)
class Settings(gpt.Settings, processes.Settings):
    weights_file: str = setting("runs/trained.pt", "where the short run's weights are kept for later commands")

    @property
    def weights(self) -> Path:
        return user_path(self.init_from or self.weights_file).absolute()


def provide(settings: Settings) -> None:
    """Returns when `settings.weights` exists."""
    if settings.weights.exists():
        return
    if settings.init_from:
        raise Refusal(f"init_from {settings.init_from} does not exist; give trained weights, or leave it out")
    settings.weights.parent.mkdir(parents=True, exist_ok=True)
    with compiling.started({"short run": partial(_train, settings)}, workers=1) as futures:
        futures["short run"].result()  # in a process that ends, and so leaves nothing on the GPU


def _train(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        gpt.short_run(settings, folder)
        with checkpoints.replacing(settings.weights) as file:
            torch.save(checkpoints.read_weights(folder)[0], file)


@torch.no_grad()
def load(model: nn.Module, source: Path) -> None:
    """In place, and only the parameters: the models agree in those, but not in their buffers."""
    weights = checkpoints.read_weights(source)[0]
    for name, parameter in model.named_parameters():
        if name not in weights or weights[name].shape != parameter.shape:
            raise Refusal(f"{source} has no {name} of shape {list(parameter.shape)}; use weights of the model's size")
        parameter.copy_(weights[name])
