"""The trainer follows edits to a copy of train_gpt.py: new parameters, other optimizers, randomness and the source."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import sample
from speedrun import ranks, snapshot
from speedrun.data import batches
from speedrun.distributed import gradients
from speedrun.errors import Refusal
from speedrun.state import checkpoints, progress

import toy

# Edits redefine names below the recipe, so that they hold whatever its text is.
MORE_PARAMETERS = """
class GPT(GPT):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scalar, self.cube = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(2, 3, 128) / 10)
        self.values = nn.Embedding(64, 128)
        self.gate = nn.Parameter(torch.randn(128, 128).T / 10)
        self.rare, self.never, self.frozen = (nn.Parameter(torch.randn(128, 128) / 10) for _ in range(3))
        self.rare_vector = nn.Parameter(torch.zeros(128))
        self.frozen.requires_grad_(False)
        self.embed.register_forward_hook(self.extend)

    def extend(self, module, inputs, x):
        (tokens,) = inputs
        y = self.scalar * self.values(tokens) + self.cube.sum((0, 1))
        y = y + y @ self.gate + y @ self.frozen
        if tokens[0, 0] > 20:
            y = y + y @ self.rare + self.rare_vector
        return x + y.type_as(x)
"""
RANDOM_AND_COUNTING = """
import random
import numpy as np

class GPT(GPT):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.register_buffer("passes", torch.zeros(()))
        self.embed.register_forward_hook(self.disturb)

    def disturb(self, module, inputs, x):
        self.passes += 1
        return F.dropout(x, 0.2) + random.random() + np.random.rand() + self.passes.item() / 10
"""
SECOND_STATE_IN_MUON = """
class Muon(Muon):
    def my_gradients(self, group):
        gradients = super().my_gradients(group)
        for gradient, square in zip(gradients, self.my_state(group, "square")):
            gradient /= square.lerp_(gradient.square(), 0.1).sqrt() + 1e-3
        return gradients
"""
PLAIN_ADAMW = """
def build_optimizers(model, settings):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [AdamW([{"params": some, "initial_lr": 0.01}]) for some in (matrices, rest)]
"""
# It keeps state in every place that it can, in other types than its parameters', and on the rank that owns each.
ODD_OPTIMIZER = """
import numpy as np

class Odd(Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "initial_lr": lr, "count": 0})
        self.calls, self.total = 0, torch.zeros(())

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.calls, group["count"] = self.calls + 1, np.float64(group["count"] + 1)
        self.state["shared"]["steps"] = self.state["shared"].get("steps", 0) + 1
        self.total += torch.rand(())
        scale = group["lr"] * (self.calls + group["count"] + self.total + self.state["shared"]["steps"]) / 10
        for index, p in enumerate(group["params"]):
            if index % ranks.count() == ranks.rank():
                state = self.state[p]
                state["sum"] = [state.get("sum", [0])[0] + p.grad.double()]
                assert state.setdefault("kind", "odd") == "odd"
                p -= scale * state["sum"][0].tanh()
            torch.distributed.broadcast(p.detach(), index % ranks.count())

def build_optimizers(model, settings):
    return [Odd(model.parameters(), settings.vector_lr)]
"""
CHANGED_OPTIMIZERS = """
recipes = build_optimizers
def build_optimizers(model, settings):
    muon, adamw = recipes(model, settings)
    return {}
"""
EDITS = {
    "parameters": MORE_PARAMETERS + SECOND_STATE_IN_MUON,
    "random": RANDOM_AND_COUNTING + PLAIN_ADAMW,
    "odd": ODD_OPTIMIZER,
}
RUN = {"steps": 4, "save_every": 1, "keep_checkpoints": 9, "val_every": 3, "val_tokens": 16, "microbatch_seqs": 4}
RUN |= {"lean": True}


def write_edited(folder, edit):
    recipe, guard, end = (toy.ROOT / "train_gpt.py").read_text().rpartition('if __name__ == "__main__":')
    folder.mkdir(exist_ok=True)
    (folder / "train_gpt.py").write_text(f"{recipe}{edit}\n{guard}{end}")
    return folder / "train_gpt.py"


def edited(folder, edit):
    return toy.imported(write_edited(folder, edit))


def train(recipe, settings):
    with ranks.joined(toy.CPU):
        return recipe.train(recipe.Settings(**settings), toy.CPU)


def cut(settings, step, name):
    """The settings that resume a copy of a run from an earlier step."""
    folder = shutil.copytree(settings["out_dir"], Path(settings["out_dir"]).with_name(name))
    for at, path in checkpoints.listed(folder).items():
        if at > step:
            path.unlink()
    return settings | {"out_dir": str(folder), "resume": True}


def assert_identical(settings, other):
    assert toy.losses(settings) == toy.losses(other)
    torch.testing.assert_close(toy.final_weights(settings), toy.final_weights(other), rtol=0, atol=0)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    runs = {}
    for name, edit in EDITS.items():
        folder = tmp_path_factory.mktemp(name)
        runs[name] = edited(folder, edit), toy.tiny_run(folder, **RUN)
        train(*runs[name])
    return runs


def work_as_a_rank(folder):
    """Each edit unbroken and resumed, in one process group, since starting one takes longer than all of these."""
    with ranks.joined(toy.CPU):
        for name, edit in EDITS.items():
            recipe = edited(folder / f"rank_{ranks.rank()}_{name}", edit)
            settings = toy.TINY | toy.files(folder) | RUN | {"lean": False, "compile": False}
            settings["out_dir"] = str(folder / name)
            recipe.train(recipe.Settings(**settings), toy.CPU)
            resumed = ranks.gather_objects(ranks.rank() or cut(settings, 2, f"{name}_resumed"))[0]
            recipe.train(recipe.Settings(**resumed), toy.CPU)

        model = torch.nn.ParameterList([torch.ones(2, 2), torch.ones(()), torch.ones(1, 2, 3), torch.ones(3, 3)])
        for parameter in list(model)[ranks.rank() : 3]:
            parameter.grad = torch.full_like(parameter, 1 + ranks.rank())
        gradients.sum_over_ranks(model)
        assert [parameter.grad.unique().item() for parameter in model] == [1, 3, 3, 0]

        optimizers = [torch.optim.SGD(model.parameters())]
        state = progress.State(progress.Progress(), recipe.Settings(), model, optimizers, None)
        with state.seeded():
            own = ranks.gather_objects(torch.rand(()).item())
        assert len(set(own)) == 2 and len(set(ranks.gather_objects(torch.rand(()).item()))) == 1


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    settings = toy.tiny_run(folder := tmp_path_factory.mktemp("two_ranks"), **RUN)
    result = toy.finish(toy.start(*toy.on_ranks(2), __file__, folder, env=toy.environment_with_root()))
    assert result.returncode == 0, result.stderr
    return lambda name: settings | {"out_dir": str(folder / name)}


@pytest.mark.parametrize("name", EDITS)
def test_a_resumed_run_equals_an_unbroken_one(one_rank, two_ranks, name):
    recipe, settings = one_rank[name]
    resumed = cut(settings, 2, "resumed") | {"seed": 5}  # which a run with a checkpoint ignores
    train(recipe, resumed)
    assert_identical(resumed, settings)
    assert_identical(two_ranks(f"{name}_resumed"), two_ranks(name))


def test_parameters_of_any_shape_train_alike_on_one_and_two_ranks(one_rank, two_ranks):
    recipe, settings = one_rank["parameters"]
    plan = batches.plan_batches(settings["train_files"], 64, 4)
    used = [(batch.shard.read(batch.offset, 64)[::32] > 20).sum() for batch in plan]
    assert 0 in used and 1 in used  # steps in which no rank, and only one, reaches the rare parameters

    continued = cut(two_ranks("parameters"), 2, "on_one_rank")
    train(recipe, continued)
    first = recipe.build_model(recipe.Settings(**settings), toy.CPU).state_dict()
    last = toy.final_weights(settings)
    for other in (two_ranks("parameters"), continued):
        assert toy.losses(other, "val_loss") == pytest.approx(toy.losses(settings, "val_loss"), abs=0.005)
        for name in ("scalar", "cube", "values.weight", "gate", "rare", "rare_vector", "never"):
            change = (last[name] - first[name]).norm()
            assert (toy.final_weights(other)[name] - last[name]).norm() < 0.2 * change, name
        assert torch.equal(toy.final_weights(other)["frozen"], first["frozen"])
    state = checkpoints.newest(Path(two_ranks("parameters")["out_dir"]))[0]["optimizer"]
    assert state["gate"].keys() == state["blocks.0.attn.q.weight"].keys() == {"momentum", "square"}
    assert all("exp_avg" in state[name] for name in ("scalar", "cube", "values.weight"))


def test_a_dropped_step_and_more_validations_leave_no_trace(one_rank, monkeypatch):
    recipe, settings = one_rank["random"]
    stopped = cut(settings, 1, "stopped") | {"val_every": 1}
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "forward_backward", toy.signalling(recipe.forward_backward))
        assert train(recipe, stopped) == 143
    train(recipe, stopped)
    assert toy.losses(stopped, "train_loss") == toy.losses(settings, "train_loss")
    assert toy.final_weights(stopped)["passes"] == 8


def test_a_resumed_run_follows_and_lists_what_changed(one_rank, tmp_path, capsys):
    settings = cut(one_rank["odd"][1], 2, "changed") | {"vector_lr": 0.0}
    train(edited(tmp_path, ODD_OPTIMIZER + "# a note"), settings)
    out = capsys.readouterr().out
    assert "changed: vector_lr from 0.01 to 0.0\n" in out and "changed: the source of train_gpt.py\n" in out
    before = checkpoints.read_weights(f"{settings['out_dir']}/checkpoint_000002.pt")[0]
    torch.testing.assert_close(toy.final_weights(settings), before, rtol=0, atol=0)


def test_state_that_cannot_be_resumed_is_refused(one_rank, two_ranks, tmp_path):
    recipe, settings = one_rank["odd"]
    with pytest.raises(Refusal, match="resume on 2 ranks"):
        train(recipe, cut(two_ranks("odd"), 2, "odd_on_one_rank"))
    with pytest.raises(Refusal, match="was trained by Odd and is now given to Muon"):
        train(toy.train_gpt, cut(settings, 2, "other_optimizers"))
    with pytest.raises(Refusal, match=r"cannot save the run's state: Odd.state\[embed.weight\]\['kind'\]"):
        train(edited(tmp_path, ODD_OPTIMIZER.replace('"odd"', "len")), toy.tiny_run(tmp_path, steps=1))


@pytest.mark.parametrize(
    ("optimizers", "words"),
    [
        ("[adamw]", "no optimizer holds .*blocks.0.attn.q.weight, "),
        ("[muon, adamw, AdamW([model.proj.bias])]", "hold proj.bias more than once"),
        ("[muon, adamw, AdamW([torch.ones(3)])]", r"shape \[3\] that is not among the model's"),
        ("[Muon(model.named_parameters(), 1, 0, 0)]", "is not a matrix, but Muon holds it"),
    ],
)
def test_every_parameter_needs_exactly_one_optimizer(tmp_path, optimizers, words):
    with pytest.raises(Refusal, match=words):
        train(edited(tmp_path, CHANGED_OPTIMIZERS.format(optimizers)), toy.tiny_run(tmp_path))
    assert not (tmp_path / "run").exists()


def test_sampling_is_in_eval_mode_and_names_other_code(tmp_path, capsys, monkeypatch):
    modes, generate = [], sample.generate
    monkeypatch.setattr(sample, "generate", lambda model, *a: modes.append(model.training) or generate(model, *a))
    for name, recipe in {"same": toy.train_gpt, "other": edited(tmp_path, "# a note")}.items():
        train(recipe, toy.tiny_run(tmp_path, steps=1, vocab_size=256, out_dir=str(tmp_path / name)))
        sample.main([str(tmp_path / name), "--tokens", "1"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "other was trained by other code" in line and line.endswith("train_gpt.py changed")
    assert modes == [False, False]


SAVING_WHILE_TORCH_IS_IMPORTED = """
import pathlib, runpy, sys
def save_edits(event, arguments):
    if event == "import" and arguments[0] == "torch":
        for name in ("train_gpt.py", "speedrun/logs/runlog.py"):
            pathlib.Path(name).write_text("raise SystemExit('saved too late')")
sys.addaudithook(save_edits)
try:
    runpy.run_path("train_gpt.py", run_name="__main__")
finally:
    import inspect, speedrun.logs.runlog
    print(inspect.getsource(speedrun.logs.runlog.RunLog.say))
"""


def test_an_edit_saved_after_the_launch_is_neither_run_nor_logged(tmp_path):
    shutil.copy(toy.ROOT / "train_gpt.py", tmp_path)
    for package in snapshot.PACKAGES:
        shutil.copytree(toy.ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    flags = toy.flags(toy.tiny_run(tmp_path, steps=1))
    result = toy.finish(toy.start(sys.executable, "-c", SAVING_WHILE_TORCH_IS_IMPORTED, *flags, cwd=tmp_path))
    assert result.returncode == 0 and "def say(" in result.stdout, result.stderr
    log = (tmp_path / "run" / "log.txt").read_text()
    for name in ("train_gpt.py", "speedrun/logs/runlog.py"):
        assert "saved too late" in (tmp_path / name).read_text()
        assert f"{'=' * 20} {name}\n{(toy.ROOT / name).read_text()}\n{'=' * 20}" in log


if __name__ == "__main__":
    work_as_a_rank(Path(sys.argv[1]))
