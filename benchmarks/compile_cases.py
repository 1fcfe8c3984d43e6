"""The models of the compile experiment: their text, their trained weights, and their gradients in fp32."""

import copy
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import gpt, plot, projects, upstream, weights
from bitsparse.compiler import verifying
from speedrun.config import setting
from speedrun.data import batches, fineweb
from speedrun.errors import Refusal
from speedrun.paths import user_path
from speedrun.shards import find_shards
from speedrun.state import checkpoints

Name = Literal["speedrun", projects.Name]
Batch = tuple[Tensor, Tensor]

_PLAIN_ROWS = 8  # in a pass of plain PyTorch, which holds all logits in fp32
_COUNTED_TOKENS = 2**25


@dataclass(frozen=True)
class Settings(weights.Settings):
    rows: int = setting(64, "rows of a pass of speedrun", least=1)
    nanochat_rows: int = setting(32, "rows of a pass of nanochat, and of its training steps", least=1)
    autoresearch_rows: int = setting(64, "the same for autoresearch", least=1)
    nanochat_clone: str = setting("", "folder of a clone of nanochat")
    autoresearch_clone: str = setting("", "folder of a clone of autoresearch")
    loss_seeds: int = setting(2, "runs of train_steps in each arm of those two; 0 to use kept weights", least=0)
    val_tokens: int = setting(1048576, "tokens in the validation after such a run", least=1)
    warmup_steps: int = setting(40, "first steps of such a run, over which the rates rise in a line", least=0)
    rate_factor: float = setting(0.35, "for the project's rates in such a run, which suit a larger batch", least=0)
    plain_steps: int = setting(0, "first steps of such a run that every arm takes in plain PyTorch", least=0)
    error_batches: int = setting(8, "batches for their gradients' errors, since a scalar's is noisy in one", least=1)

    def share_of_rates(self, step: int) -> float:
        """After the warm-up they stay until half of the steps are done, and then fall in a line."""
        rising = (step + 1) / max(1, self.warmup_steps)
        falling = 2 * (1 - step / self.train_steps)
        return self.rate_factor * min(rising, 1, falling)

    def clone_of(self, name: projects.Name) -> str:
        return self.nanochat_clone if name == "nanochat" else self.autoresearch_clone

    def weights_of(self, name: Name) -> Path:
        if name == "speedrun":
            return self.weights
        file = user_path(self.weights_file).absolute()
        return file.with_stem(f"{file.stem}_{name}")


def check(settings: Settings, name: Name) -> upstream.Script:
    """Refuses a case that lacks its clone or its weights. Returns the file that holds its model."""
    if name == "speedrun":
        return upstream.read(settings.clone)
    script = projects.read(name, settings.clone_of(name))
    if not settings.loss_seeds and not settings.weights_of(name).exists():
        raise Refusal(f"{settings.weights_of(name)} does not exist; pass --loss_seeds 1 or more, which trains it")
    return script


class Case:
    """A plain model, and some batches of validation text."""

    model: nn.Module
    batches: list[Batch]
    loss_is_mean = False
    autocasts = False

    @property
    def batch(self) -> Batch:
        """The one that is timed."""
        return self.batches[0]

    def context(self) -> AbstractContextManager[object]:
        """That of a forward pass."""
        return torch.autocast(self.batch[0].device.type, torch.bfloat16, enabled=self.autocasts)

    def forward_backward(self, model: nn.Module, batch: Batch) -> Tensor:
        with self.context():
            loss = model(*batch)
        loss.backward()
        return loss.detach()

    def per_token(self, loss: Tensor) -> float:
        return loss.item() / (1 if self.loss_is_mean else self.batch[1].numel())

    def train(self, compiled: nn.Module) -> plot.Row:
        """Whatever training this arm does itself. Afterwards the case's weights exist."""
        return {}

    def gradient_errors(self, compiled: nn.Module) -> list[tuple[str, float]]:
        """Relative to fp32, over all `batches` together."""
        exact = copy.deepcopy(self.model)
        verifying.widen(exact)
        squares: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for batch in self.batches:
            self.forward_backward(compiled, batch)
            found = verifying.take_gradients(self.model)
            for name, truth in self._exact_gradients(exact, batch).items():
                squares[name] += torch.stack([(found[name] - truth).norm(), truth.norm()]).cpu().double().square()
        return [(name, (error / size).sqrt().item()) for name, (error, size) in squares.items() if size]

    def _exact_gradients(self, exact: nn.Module, batch: Batch) -> dict[str, Tensor]:
        for part, share in self._parts(batch):
            with verifying.InFP32():
                (share * exact(*part)).backward()
        return verifying.take_gradients(exact)

    def _parts(self, batch: Batch) -> Iterator[tuple[Batch, float]]:
        """Small enough for plain PyTorch, each with the factor that its loss has in the batch's."""
        inputs, targets = batch
        for part in zip(inputs.split(_PLAIN_ROWS), targets.split(_PLAIN_ROWS), strict=True):
            yield part, len(part[0]) / len(inputs) if self.loss_is_mean else 1


class Speedrun(Case):
    """Modded-NanoGPT's class, which takes the weights of this trainer's short run."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        model_class = upstream.read(settings.clone).definitions().GPT
        self.model = model_class(settings.vocab_size, settings.num_layers, settings.model_dim).to(device)
        stream = gpt.text(settings, settings.rows * settings.seq_len, device)
        inputs, targets = gpt.as_rows(stream, settings.rows, settings.seq_len)
        self.batches = [(inputs.int(), targets.clone())]


class Project(Case):
    """A model that each arm trains with the project's own optimizer. The first run's weights are kept for all."""

    model: projects.Model
    loss_is_mean = True

    def __init__(self, settings: Settings, name: projects.Name, device: torch.device) -> None:
        self.model = projects.build(name, settings.clone_of(name), device)
        self.autocasts = name == "autoresearch"
        self._settings = settings
        self._weights = settings.weights_of(name)
        self._device = device
        self._seq_len: int = self.model.config.sequence_len
        rows = settings.nanochat_rows if name == "nanochat" else settings.autoresearch_rows
        self._tokens = rows * self._seq_len
        self._ids = ids_by_frequency(settings.train_files, self.model.config.vocab_size).to(device)
        text = self._validation_rows(settings.error_batches * self._tokens)
        self.batches = [self._mapped(part) for part in text.split(rows, 1)]

    def _validation_rows(self, tokens: int) -> Tensor:
        rows = max(1, tokens // self._seq_len)
        stream = gpt.text(self._settings, rows * self._seq_len, self._device)
        return gpt.as_rows(stream, rows, self._seq_len)

    def _mapped(self, rows: Tensor) -> Batch:
        return self._ids[rows[0]], self._ids[rows[1]]

    def train(self, compiled: nn.Module) -> plot.Row:
        losses = []
        starts = []
        for seed in range(self._settings.loss_seeds):
            starts.append(self._run(compiled, seed))
            losses.append(self._validation_loss())
            print(f"seed {seed}: val_loss {losses[-1]:.4f}", flush=True)
            if not self._weights.exists():
                self._weights.parent.mkdir(parents=True, exist_ok=True)
                with checkpoints.replacing(self._weights) as file:
                    torch.save(self.model.state_dict(), file)
        if not losses:
            return {}
        return {"val_loss": statistics.mean(losses), "val_loss_by_seed": losses, "start_sha256_by_seed": starts}

    def _run(self, compiled: nn.Module, seed: int) -> str:
        """Returns a digest of the weights from which the compiled steps start."""
        start = ""
        torch.manual_seed(seed)
        self.model.init_weights()
        optimizer = self.model.setup_optimizer()
        steps = self._settings.train_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self._settings.share_of_rates)
        plan = batches.plan_batches(self._settings.train_files, self._tokens, steps, repeat=True)
        for step, rows in enumerate(batches.load_batches(plan, self._tokens, self._seq_len, self._device)):
            if step == self._settings.plain_steps:
                start = gpt.digest(self.model.state_dict())
            if step < self._settings.plain_steps:
                self._plain_forward_backward(self._mapped(rows))
            else:
                self.forward_backward(compiled, self._mapped(rows))
            optimizer.step()
            schedule.step()
            self.model.zero_grad()
        return start

    def _plain_forward_backward(self, batch: Batch) -> None:
        for part, share in self._parts(batch):
            with _repeating_exactly():  # so that all arms come out of their plain steps with the same weights
                with self.context():
                    loss = self.model(*part)
                (share * loss).backward()

    @torch.no_grad()
    def _validation_loss(self) -> float:
        """In plain PyTorch, so that all arms are judged by the same code."""
        rows = self._validation_rows(self._settings.val_tokens)
        with self.context():
            totals = [self.model(*self._mapped(part)) * part.size(1) for part in rows.split(_PLAIN_ROWS, 1)]
        return torch.stack(totals).sum().item() / rows.size(1)


@contextmanager
def _repeating_exactly() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


def ids_by_frequency(train_files: str, vocab_size: int) -> Tensor:
    """For each id in the shards, its rank by frequency at their start. The rarest share the vocabulary's last id."""
    if not (shards := find_shards(train_files)):
        raise Refusal(f"train_files {train_files} matches no file; point it at shards")
    tokens = shards[0].read(0, min(shards[0].tokens, _COUNTED_TOKENS))
    counts = torch.from_numpy(np.bincount(tokens, minlength=2**16))
    return counts.argsort(descending=True, stable=True).argsort().clamp(max=vocab_size - 1)


def fetch(settings: Settings, names: tuple[Name, ...]) -> None:
    """Here, or every arm would download it. One training shard is enough, since a project's run repeats its text."""
    steps = int(any(name != "speedrun" for name in names))
    fineweb.fetch_needed(settings.train_files if steps else "", settings.val_files, steps, 1)


def build(settings: Settings, name: Name, device: torch.device) -> Case:
    return Speedrun(settings, device) if name == "speedrun" else Project(settings, name, device)
