"""Optimizers in the shapes that entries of the optimization track have resume exactly, on one rank and on two."""

import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim import Optimizer

import train_gpt
from speedrun import ranks
from speedrun.errors import Refusal
from speedrun.state import checkpoints
from speedrun.state.optimizer_state import OptimizerState

import toy

RUN = {"steps": 5, "save_every": 3, "val_every": 2, "val_tokens": 16, "lean": False, "compile": False}
RUN |= {"ffn_cache": "dense"}
recipes = train_gpt.build_optimizers


class Extrapolating(Optimizer):
    """Wraps other optimizers, and moves on along the recent trend of their steps."""

    def __init__(self, model, settings):
        super().__init__(model.parameters(), {"lr": 1.0, "initial_lr": 1.0})
        self.inner = recipes(model, settings)
        self.calls = 0
        for parameter in model.parameters():
            self.state[parameter]["trend"] = (torch.zeros_like(parameter), 0)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        before = [parameter.clone() for parameter in group["params"]]
        for optimizer in self.inner:
            for inner_group in optimizer.param_groups:
                inner_group["lr"] = inner_group["initial_lr"] * group["lr"]
            optimizer.step()
        self.calls += 1
        for parameter, old in zip(group["params"], before, strict=True):
            trend, _ = self.state[parameter]["trend"]
            self.state[parameter]["trend"] = (trend.lerp(parameter - old, 0.5), self.calls)
            parameter += trend / self.calls


class AveragingMuon(train_gpt.Muon):
    """Pulls each matrix towards its running average, by a share that its own generator draws."""

    def __init__(self, matrices):
        super().__init__(matrices, lr=0.03, weight_decay=0.01, momentum=0.9)
        self.average = {matrix: matrix.detach().clone() for _, matrix in matrices}
        self.generator = torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        super().step()
        for matrix, average in self.average.items():
            average.lerp_(matrix, 0.3)
            matrix.lerp_(average, torch.rand((), generator=self.generator).item() / 2)


class WhitenedMuon(train_gpt.Muon):
    """Divides gradients by the size of their inputs. Each rank's hooks add to its buffers, read every second step."""

    def __init__(self, model, matrices):
        super().__init__(matrices, lr=0.03, weight_decay=0.01, momentum=0.9)
        layers = [model.get_submodule(name.removesuffix(".weight")) for name, _ in matrices]
        widths = [layer.weight.size(1) for layer in layers]
        self.scales = torch.ones(sum(widths))
        self.calls = self.tokens = 0
        self.inputs = {}
        for layer, scale in zip(layers, self.scales.split(widths), strict=True):
            layer.register_buffer("squares", torch.zeros_like(scale), persistent=False)
            layer.register_forward_pre_hook(self.record)
            self.inputs[layer.weight] = {"squares": layer.squares, "scale": scale}

    def record(self, layer, inputs):
        rows = inputs[0].detach().flatten(0, -2).float()
        layer.squares += rows.square().sum(0)
        self.tokens += len(rows)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            squares = torch.cat([each["squares"] for each in self.inputs.values()])
            dist.all_reduce(squares)
            self.scales.lerp_((squares / self.tokens).sqrt(), 0.5)
            torch._foreach_zero_([each["squares"] for each in self.inputs.values()])
            self.tokens = 0
        for matrix, each in self.inputs.items():
            matrix.grad /= each["scale"]
        super().step()


def in_place_of_muon(make):
    def build_optimizers(model, settings):
        matrices = [(name, p) for name, p in model.named_parameters() if name.startswith("blocks.") and p.ndim == 2]
        muon = make(model, matrices)
        for group in muon.param_groups:
            group["initial_lr"] = group["lr"]
        return [muon, recipes(model, settings)[1]]

    return build_optimizers


PORTS = {
    "wrapper": lambda model, settings: [Extrapolating(model, settings)],
    "average": in_place_of_muon(lambda model, matrices: AveragingMuon(matrices)),
    "statistics": in_place_of_muon(WhitenedMuon),
}


def settings_of(folder, run, **changes):
    return toy.TINY | toy.files(folder) | RUN | {"out_dir": str(folder / run)} | changes


def train(name, settings, code=0):
    with mock.patch.object(train_gpt, "build_optimizers", PORTS[name]):
        assert train_gpt.train(train_gpt.Settings(**settings), toy.CPU) == code


def resume(name, folder, run, copy):
    """From step 3 of a copy of the run. Another seed gives the constructors other weights, as init_from does."""
    if ranks.rank() == 0:
        shutil.copytree(folder / run, folder / copy)
        checkpoints.listed(folder / copy)[RUN["steps"]].unlink()
    ranks.gather_objects(None)
    train(name, settings_of(folder, copy, resume=True, seed=5))


def load_and_save(folder, run):
    """Each rank must take the momenta of its own matrices and no others."""
    settings = train_gpt.Settings(**settings_of(folder, run))
    model = train_gpt.build_model(settings, toy.CPU)
    wrapper = Extrapolating(model, settings)
    state = OptimizerState(model, [wrapper])
    assert state.load(checkpoints.load(folder / run / "checkpoint_000003.pt")) == []
    muon = wrapper.inner[0]
    assert muon.state.keys() == {matrix for group in muon.param_groups for matrix in muon.mine(group)}
    saved = state.collect()
    if ranks.rank() == 0:
        torch.save(saved, folder / f"{run}_again.pt")


def tensors_in(path):
    nodes = checkpoints.load(path)["state"]["nodes"]
    return {name: node["content"] for name, node in nodes.items() if node["kind"] == "storage"}


def train_and_resume_each(folder):
    with ranks.joined(toy.CPU):
        for name in PORTS:
            run = f"{name}_on_{ranks.count()}"
            train(name, settings_of(folder, run))
            resume(name, folder, run, f"{run}_resumed")
        if ranks.count() == 2:
            load_and_save(folder, "wrapper_on_1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    toy.tiny_run(folder := tmp_path_factory.mktemp("ports"))
    train_and_resume_each(folder)
    environment = toy.environment_with_root()
    environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    result = toy.finish(toy.start(*toy.on_forked_ranks(2), __file__, folder, env=environment))
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", PORTS)
def test_a_port_resumes_exactly(folder, name, count):
    unbroken, resumed = (settings_of(folder, f"{name}_on_{count}{end}") for end in ("", "_resumed"))
    assert "resuming after step 3" in Path(resumed["out_dir"], "log.txt").read_text().splitlines()
    assert toy.losses(resumed) == toy.losses(unbroken)
    torch.testing.assert_close(toy.final_weights(resumed), toy.final_weights(unbroken), rtol=0, atol=0)


def test_a_wrapped_muons_state_is_dealt_out_to_another_rank_count(folder):
    with ranks.joined(toy.CPU):
        load_and_save(folder, "wrapper_on_2")
    for run in ("wrapper_on_1", "wrapper_on_2"):
        before = tensors_in(folder / run / "checkpoint_000003.pt")
        assert sum("['momentum']" in path for path in before) == 6
        torch.testing.assert_close(tensors_in(folder / f"{run}_again.pt"), before, rtol=0, atol=0)


def test_a_stop_in_a_step_leaves_no_statistics_half_gathered(folder):
    settings = settings_of(folder, "stopped")
    with ranks.joined(toy.CPU):
        with mock.patch.object(train_gpt, "forward_backward", toy.signalling(train_gpt.forward_backward)):
            train("statistics", settings, code=128 + signal.SIGTERM)
        train("statistics", settings | {"resume": True})
    assert toy.losses(settings) == toy.losses(settings_of(folder, "statistics_on_1"))


def test_each_ranks_own_statistics_are_refused_on_another_rank_count(folder):
    words = r"model.blocks.0.attn.q.squares differs among its 2 ranks; resume on 2 ranks"
    with ranks.joined(toy.CPU), pytest.raises(Refusal, match=words):
        resume("statistics", folder, "statistics_on_2", "statistics_from_2_to_1")


if __name__ == "__main__":
    train_and_resume_each(Path(sys.argv[1]))
