"""The interface that a user's own copy of the loop relies on."""

import math
import re

import pytest

import evaluate
from benchmarks.edits import edited_text
from bitsparse.compiler import verifying
from speedrun import ranks
from speedrun.errors import Diverged, Refusal
from speedrun.logs import steps
from speedrun.logs.logfile import read_starts
from speedrun.state import checkpoints

import toy

UPDATE = "            update(optimizers, step, settings.steps, settings)\n"
END = "            run.end_step(torch.stack(losses).sum())\n"
LAST = "            if step == settings.steps:\n"
LOSS = 'F.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten(), reduction="sum")'


@pytest.fixture
def edit(tmp_path):
    def recipe(changes):
        (tmp_path / "train_gpt.py").write_text(edited_text(changes))
        return toy.imported(tmp_path / "train_gpt.py")

    return recipe


@pytest.fixture(params=[False, True], ids=["at once", "a step late"])
def reading(request, monkeypatch):
    """A CPU reads its figures as late as a GPU does, in one of the two."""
    monkeypatch.setattr(steps, "is_read_late", lambda device: request.param)


def train(recipe, settings):
    with ranks.joined(toy.CPU):
        return recipe.train(recipe.Settings(**settings), toy.CPU)


def column(settings, name):
    return {row["step"]: row[name] for row in toy.rows(settings) if name in row}


def documented_average():
    """The worked edit of docs/editing.md, as the changes that its diff makes."""
    diff = re.search(r"```diff\n(.*?)```", (toy.ROOT / "docs" / "editing.md").read_text(), re.DOTALL)[1]
    changes = {}
    for line in filter(str.strip, diff.splitlines()):
        if line.startswith(" "):
            above = line[1:] + "\n"
        elif line.startswith("+"):
            changes[above] = changes.get(above, above) + line[1:] + "\n"
    return changes


def test_the_documented_weight_average_is_validated_and_resumes_exactly(tmp_path, edit, reading):
    recipe = edit(documented_average())
    whole = toy.tiny_run(tmp_path, out_dir=str(tmp_path / "whole"))
    train(recipe, whole)
    raw, average = column(whole, "val_loss"), column(whole, "average_val_loss")
    assert average.keys() == raw.keys() and average[0] == raw[0] and raw[6] < average[6] < raw[0]

    stopped = whole | {"out_dir": str(tmp_path / "stopped")}
    recipe.forward_backward = toy.signalling(recipe.forward_backward, at_call=4)
    assert train(recipe, stopped) == 143
    assert train(recipe, stopped | {"resume": True}) == 0
    assert (column(stopped, "val_loss"), column(stopped, "average_val_loss")) == (raw, average)

    plain = whole | {"out_dir": str(tmp_path / "plain")}
    toy.train_here(plain)
    assert toy.losses(plain) == toy.losses(whole)


def test_state_that_only_one_rank_keeps_makes_all_ranks_finish_the_turn(tmp_path):
    loop = "        for step in run.steps():\n"
    added = """\
            if ranks.rank() == 0:
                run.state["turns"] = step + 1
            if ranks.rank() == 1 and step == 2:
                signal.raise_signal(signal.SIGTERM)
"""
    script = tmp_path / "train_gpt.py"
    script.write_text(edited_text({"import math\n": "import math\nimport signal\n", loop: loop + added}))
    settings = toy.tiny_run(tmp_path, microbatch_seqs=2, rank_timeout=20)
    process = toy.start(*toy.on_ranks(2), script, *toy.flags(settings), env=toy.environment_with_root())
    result = toy.finish(process)
    assert "stopped after step 3" in result.stdout, result.stderr

    plain = settings | {"out_dir": str(tmp_path / "plain")}
    toy.train_here(plain)
    assert toy.losses(settings, "train_loss") == pytest.approx(toy.losses(plain, "train_loss")[:3], abs=0.01)
    assert toy.losses(settings, "val_loss") == pytest.approx(toy.losses(plain, "val_loss")[:2], abs=0.01)


def test_own_figures_land_on_their_steps_in_order(tmp_path, edit, reading, capsys):
    before = "            run.log(before=step)\n"
    within = "            run.log(within=torch.tensor(step + 1), nothing=math.nan)\n"
    after = "            run.log(after=step + 1)\n"
    settings = toy.tiny_run(tmp_path, steps=5, val_every=0)
    train(edit({LAST: before + LAST, UPDATE: UPDATE + within, END: END + after}), settings)
    assert column(settings, "before") == {step: step for step in range(6)}
    assert column(settings, "within") == column(settings, "after") == {step: step for step in range(1, 6)}
    assert set(column(settings, "nothing").values()) == {None}
    order = [row["step"] for row in toy.rows(settings)]
    assert order == sorted(order) and "within:5" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_is_never_saved_however_late_it_is_read(tmp_path, edit, reading):
    recipe = edit({END: END.replace(".sum())", ".sum() * (math.nan if step == 3 else 1))")})
    with pytest.raises(Diverged, match="nan at step 4"):
        train(recipe, toy.tiny_run(tmp_path, save_every=2, val_every=0))
    assert list(checkpoints.listed(tmp_path / "run")) == [2]


def test_a_loop_that_ends_early_saves_and_logs_its_last_step(tmp_path, edit, reading):
    settings = toy.tiny_run(tmp_path, val_every=0)
    assert train(edit({END: END + "            if step == 2:\n                break\n"}), settings) == 0
    assert list(column(settings, "train_loss")) == [1, 2, 3] and list(checkpoints.listed(tmp_path / "run")) == [3]


@pytest.mark.parametrize(
    ("loss", "warns"),
    [
        (LOSS.replace(', reduction="sum"', ""), True),
        (LOSS.replace("reduction", "label_smoothing=0.5, reduction"), False),
        (f"{LOSS} + {LOSS.replace('targets', 'targets.roll(1, 1)')} / 2", False),
    ],
    ids=["a mean", "smoothing", "a second target"],
)
def test_val_loss_is_the_cross_entropy_of_the_logits_whatever_the_training_loss(tmp_path, edit, capsys, loss, warns):
    settings = toy.tiny_run(tmp_path, steps=2, lean=True)
    train(edit({LOSS: loss}), settings)
    assert ("warning: the training loss is not a sum" in capsys.readouterr().out) == warns
    evaluate.main([settings["out_dir"], "--json"])
    evaluated = float(re.search(r'"loss": ([\d.]+)', capsys.readouterr().out)[1])
    losses = column(settings, "val_loss")
    assert losses[0] == pytest.approx(math.log(64), abs=1e-4) and losses[2] == pytest.approx(evaluated, abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({END: ""}, "must call run.end_step"),
        ({LAST: "            run.sum_gradients()\n" + LAST}, "a step starts with run.microbatches"),
        ({LAST: "            run.log(val_loss=1)\n" + LAST}, "the trainer logs val_loss itself"),
        ({LAST: "            run.validation_loss({'w': torch.ones(1)})\n" + LAST}, "by the names in model.state_dict"),
        ({LAST: "            run.validation_loss({'proj.bias': torch.ones(1)})\n" + LAST}, r"the shape \[64\]"),
        ({"def logits(": "def head(", "(self.logits(x)": "(self.head(x)"}, "validation needs model.logits"),
    ],
)
def test_a_misuse_is_named(tmp_path, edit, changes, words):
    with pytest.raises(Refusal, match=words):
        train(edit(changes), toy.tiny_run(tmp_path))


def test_the_start_is_in_the_log_and_in_its_facts(tmp_path, capsys):
    toy.train_here(toy.tiny_run(tmp_path, steps=1, num_layers=2, microbatch_seqs=4))
    out = capsys.readouterr().out
    assert re.search(r"\nMuon holds blocks.\*.attn.q.weight, .*\nAdamW holds embed.weight, proj.weight, norm1", out)
    (start,) = read_starts(tmp_path / "run" / "log.txt")
    assert start.saved_step == 1 and start.other_facts["microbatch_rows"] == 4


@pytest.mark.parametrize(
    ("changes", "shares", "mlps"),
    [
        ({"self.fc = ": "self.up = ", "self.fc(x)": "self.up(x)"}, 1, 1),
        ({"self.fc(x).relu().square()": "F.silu(self.fc(x))"}, 0, 0),
        ({"for block in self.blocks:": "for block in [*self.blocks] * 3:"}, 3, 3),
    ],
    ids=["renamed", "no ReLU", "looped"],
)
def test_the_trainer_learns_the_mlps_from_the_model(tmp_path, edit, capsys, changes, shares, mlps):
    settings = toy.tiny_run(tmp_path, steps=1, lean=True, arena_density=0.75)
    train(edit(changes), settings)
    assert ("warning: ffn_cache = bitsparse applies to no MLP" in capsys.readouterr().out) == (not mlps)
    first, step, _ = toy.rows(settings)
    assert len(first.get("nonzero_by_layer", [])) == shares and step["arena_miss_share"] == 0
    if mlps:
        assert step["arena_mib"] == 0.75 * mlps * 64 * 512 * 2 / 2**20


def test_an_expert_that_gets_no_token_leaves_every_figure_finite(tmp_path, edit):
    mlp = "        return self.proj(self.fc(x).relu().square())\n"
    idle_expert = "        x = x + self.fc(x[:, :0]).relu().sum()\n"
    settings = toy.tiny_run(tmp_path, steps=1)
    train(edit({mlp: idle_expert + mlp}), settings)
    assert column(settings, "nonzero_by_layer")[0] == pytest.approx([0.5], abs=0.05)
    assert not re.search("NaN|null", (tmp_path / "run" / "metrics.jsonl").read_text())


def test_a_copy_of_the_recipe_under_the_originals_name_trains_as_it_reads(tmp_path):
    (tmp_path / "copy.py").write_text(edited_text({"SOFTCAP = 15.0": "SOFTCAP = 0.01"}))
    settings = toy.tiny_run(tmp_path, steps=2, lean=True, head_lr=0.1)
    train(toy.imported(tmp_path / "copy.py", name="train_gpt"), settings)
    assert [loss for *_, loss in toy.losses(settings)] == pytest.approx([math.log(64)] * 4, abs=0.02)


def test_verify_comes_before_training_and_a_failure_ends_the_run(tmp_path, capsys, monkeypatch):
    settings = toy.tiny_run(tmp_path, steps=1, lean=True, verify=True)
    toy.train_here(settings)
    assert "passed: every error is within the limit" in capsys.readouterr().out
    monkeypatch.setattr(verifying, "_ROUNDING_MARGIN", 0.01)
    with pytest.raises(Refusal, match="on rank 0, the compiled model's gradients differ"):
        toy.train_here(settings | {"out_dir": str(tmp_path / "failing")})
