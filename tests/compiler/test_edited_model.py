"""An edit to train_gpt.py is what trains, and the pieces that it left alone keep their kernels."""

from collections import Counter

import pytest
import torch
from checks import error
from models import batch, build, gradients
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.utils import fresh_cache

import bitsparse
import train_gpt
from benchmarks import edits
from benchmarks.edits import edited
from bitsparse import needs
from bitsparse.compiler import compat, segments
from bitsparse.compiler.models import runner_of
from speedrun import errors, validation
from speedrun.hardware import machine

ALL = Counter({"embedding": 1, "qkv": 2, "projection": 2, "MLP": 2, "head": 1})  # in two blocks
FIRST, SECOND = "x = x + self.attn(self.norm1(x))", "return x + self.mlp(self.norm2(x))"
ACTIVATION = "self.fc(x).relu().square()"
ROTARY = "self.rotary = Rotary()"
WINDOW = "attn_mask=torch.ones(q.size(2), q.size(2), dtype=torch.bool, device=q.device).tril().triu(-7)"
NO_MLP = {"MLP": 0, "projection": 2}  # its last layer is a projection and an addition
IN_CHUNKS = {"head": 0, "chunked head": 1}
BARE_QKV = {"qkv": 0, "part of qkv": 1}
BARE_MLP = {"MLP": 0, "part of an MLP": 1}
OF_BENCHMARKS = dict.fromkeys(["z_loss", "label_smoothing"], IN_CHUNKS)
QKV_WITHOUT_NORM = {"qkv": 0, "qkv without its norm": 1}

# Each edit, and the counts that it changes in a model of one block. No other test holds those that a kernel may learn.
EDITS = {
    "half the stream": (
        {FIRST: "x = 0.5 * x + self.attn(self.norm1(x))", SECOND: "return 0.5 * x + self.mlp(self.norm2(x))"},
        {},
    ),
    "sliding window": ({"is_causal=True": WINDOW}, {}),
    "half a cap": ({"SOFTCAP**2)": "SOFTCAP**2 + 1)"}, IN_CHUNKS),
    "gelu": ({ACTIVATION: "F.gelu(self.fc(x))"}, NO_MLP),
    "cube": ({ACTIVATION: "self.fc(x).relu() ** 3"}, NO_MLP),
    "other spellings": ({ACTIVATION: "F.relu(self.fc(x)) ** 2", FIRST: "x = self.attn(self.norm1(x)) + x"}, {}),
    "other constants and sizes": (
        {
            "SOFTCAP = 15.0": "SOFTCAP = 3",
            "torch.finfo(torch.float32).eps": "0.1",
            "HEAD_DIM = 128": "HEAD_DIM = 64",
            "ATTENTION_SCALE = 0.12": "ATTENTION_SCALE = 0.3",
            "Linear(width, 4 * width)": "Linear(width, 8 * width)",
            "Linear(4 * width, width": "Linear(8 * width, width",
            ACTIVATION: "self.fc(x).relu()",
        },
        {},
    ),
    "no biases or gains": (
        {", self.bias.type_as(x))": ")", "(rms_norm(x) * self.gains.type_as(x))": "rms_norm(x)"},
        {},
    ),
    "another rotary": ({"b * cos - a * sin": "b * cos + a * sin"}, BARE_QKV),
    "another norm": (
        {"self.gains.type_as(x)": "(1 + self.gains).type_as(x)"},
        {},
    ),
    "layer norm": (
        {"rms_norm(x) * self.gains": "rms_norm(x - x.mean(-1, keepdim=True)) + self.gains"},
        {"embedding": 0, "head": 0, "head without its norm": 1} | QKV_WITHOUT_NORM | BARE_MLP,
    ),
    **{name: (changes, OF_BENCHMARKS.get(name, {})) for name, changes in edits.EDITS.items()},
    "dropout": ({SECOND: "return x + F.dropout(self.mlp(self.norm2(x)), 0.3, self.training)"}, BARE_MLP),
    "parallel branches": ({FIRST: "n = self.norm1(x)", SECOND: "return x + self.attn(n) + self.mlp(n)"}, {}),
    "a norm changed in place": ({SECOND: "return x + self.mlp(self.norm2(x).mul_(2))"}, NO_MLP),
    "a layer without gradients": (
        {FIRST: "with torch.no_grad():\n            n = self.norm1(x)\n        x = x + self.attn(n)"},
        QKV_WITHOUT_NORM,
    ),
    "the activation used twice": (
        {f"return self.proj({ACTIVATION})": f"h = {ACTIVATION}\n        return self.proj(h) * h.mean()"},
        {"MLP": 0},
    ),
    "tied and frozen weights": (
        {ROTARY: f"{ROTARY}\n        self.v.weight = self.q.weight\n        self.k.weight.requires_grad_(False)"},
        {},
    ),
    "a branch on the data": (
        {SECOND: "return x + self.mlp(self.norm2(x)) if x.abs().max() > 1 else x"},
        {"embedding": 0},
    ),
}
# These change what passes from one block to the next, so they run with two.
ACROSS_BLOCKS = {"half the stream", "value_embeddings", "residual_scalars", "parallel branches", "a branch on the data"}


def assert_plain_gradients(model, passes=2):
    want, got = (gradients(model, rows=2, passes=passes, plain=plain) for plain in (True, False))
    assert got.keys() == want.keys()
    for name, grad in got.items():
        assert error(grad, want[name]) < 1e-5, name


@pytest.mark.parametrize("name", EDITS)
def test_the_default_trains_the_edit(name):
    changes, counts = EDITS[name]
    layers = 2 if name in ACROSS_BLOCKS else 1
    model = build("cpu", edited(changes), num_layers=layers).float()
    assert_plain_gradients(model)
    every_piece = {"embedding": 1, "qkv": layers, "projection": layers, "MLP": layers, "head": 1}
    assert runner_of(model).pieces.counts == Counter(every_piece | {piece: layers * n for piece, n in counts.items()})


@pytest.mark.parametrize(
    "settings",
    [{"lean": False, "ffn_cache": cache} for cache in ("bitsparse", "checkpoint")] + [{"attention_cache": "recompute"}],
    ids=str,
)
@pytest.mark.parametrize("name", ["gelu", "attention_gate"])
def test_every_cache_trains_the_edit(name, settings):
    model = build("cpu", edited(EDITS[name][0]), num_layers=1, **settings).float()
    assert_plain_gradients(model)
    assert runner_of(model).pieces.counts["MLP"] == (0 if name == "gelu" else 1)


@pytest.fixture
def quick_inductor():
    """Without the parts that take most of a first compilation on a CPU."""
    with inductor_config.patch({"cpp_cache_precompile_headers": False, "cpp.simdlen": 1, "pattern_matcher": False}):
        yield


@pytest.mark.usefixtures("quick_inductor")
def test_what_lies_between_the_kernels_is_compiled_once_for_all_blocks(device, monkeypatch):
    compiled, inductor = [], compat.inductor
    monkeypatch.setattr(compat, "inductor", lambda *arguments: compiled.append(1) or inductor(*arguments))
    gradients(build(device, compile=True).float(), rows=2)
    assert not compiled
    model = build(device, edited({FIRST: "x = x.sin() + self.attn(self.norm1(x))"}), compile=True).float()
    assert_plain_gradients(model)
    assert len(compiled) == 1 and runner_of(model).pieces.counts == ALL


def start_again(monkeypatch):
    """Forgets what this process has compiled, so that only the disk has it."""
    monkeypatch.setattr(segments, "_compiled", {})
    counters["inductor"].clear()


@pytest.mark.usefixtures("quick_inductor")
def test_a_later_start_loads_the_compiled_code_from_disk(device, monkeypatch):
    found = []
    with fresh_cache():
        for _ in range(2):
            start_again(monkeypatch)
            model = build(device, edited({FIRST: "x = x.sin() + self.attn(self.norm1(x))"}), compile=True).float()
            assert_plain_gradients(model)
            found.append([counters["inductor"][f"fxgraph_cache_{outcome}"] for outcome in ("miss", "hit")])
    assert found == [[2, 0], [0, 2]]  # forward and backward


@pytest.mark.usefixtures("quick_inductor")
def test_an_edit_to_a_custom_backward_holds_at_the_next_start(monkeypatch):
    @torch.library.custom_op("edited_model::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.ops.edited_model.copy.default, (graph.placeholder("x"),)),))
    for factor in 2, 3:
        start_again(monkeypatch)
        copy.register_autograd(lambda _, grad, factor=factor: factor * grad)
        x = torch.ones(4, requires_grad=True)
        segments.run_compiled(torch.fx.GraphModule({}, graph), x)[0].sum().backward()
        assert x.grad.tolist() == [factor] * 4


@pytest.mark.usefixtures("quick_inductor")
def test_without_a_cpu_compiler_only_an_edit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(needs, "unusable_gpus", lambda: None)
    machine.check(train_gpt.Settings(num_layers=1))
    gradients(build("cpu", compile=True).float(), rows=2)
    model = build("cpu", edited({FIRST: "x = x.cos() + self.attn(self.norm1(x))"}), compile=True).float()
    absent = inductor_config.patch({"cpp.cxx": (str(tmp_path / "absent"),)})  # Inductor read CXX at its import.
    with absent, pytest.raises(RuntimeError) as raised:
        gradients(model, rows=2)
    assert "--compile false" in errors.explain(raised.value)


def test_the_report_names_each_piece_and_warns_of_an_mlp_without_bitsparse(capsys):
    model = build("cpu", edited(EDITS["gelu"][0]), num_layers=1).float()
    gradients(model, rows=2)
    bitsparse.report(model)
    lines = capsys.readouterr().out.splitlines()
    _, embedding, qkv, _, mlp, head, _, warning = [line for line in lines if not line.startswith("    ")]
    outcomes = [line.split(":")[1].strip() for line in (embedding, qkv, mlp, head)]
    assert outcomes == ["1 × lean", "1 × lean", "as written", "1 × lean"]
    assert warning.startswith("warning: ffn_cache = bitsparse applies to no MLP")


def test_the_arena_follows_the_hidden_width():
    usual = build("cpu", num_layers=1)
    wider = build("cpu", edited(EDITS["other constants and sizes"][0]), num_layers=1)
    for model in usual, wider:
        model(*batch(8, "cpu"))
    assert wider.arena.nbytes == 2 * usual.arena.nbytes


def test_a_hook_that_is_added_later_fires_and_takes_effect():
    model, seen = build("cpu", edited({})).float(), {}
    gradients(model, rows=2)
    model.blocks[0].register_forward_hook(
        lambda module, inputs, output: seen.update(stream=output.detach()) or 2 * output
    )
    model(*batch(2, "cpu"))
    from_runner = seen.pop("stream")
    assert_plain_gradients(model, passes=1)
    assert error(from_runner, seen["stream"]) < 1e-5 and runner_of(model).pieces.counts == ALL


def test_a_python_value_that_keeps_changing_is_followed_and_named():
    skipping = {"            x = block(x)": "            x = block(x) if self.step % 3 else x / (1 + self.step)"}
    model = build("cpu", edited(skipping), num_layers=1).float()
    notes = []
    runner_of(model).announce = notes.append
    for model.step in range(11):
        assert_plain_gradients(model, passes=1)
    assert runner_of(model).pieces.counts["MLP"] == 1
    assert any(note.startswith("GPT.trunk reads a Python value") for note in notes)


def test_validation_runs_in_eval_mode():
    model = build("cpu", edited(EDITS["dropout"][0]), num_layers=1).float()
    inputs = batch(2, "cpu")
    loss = validation.first_pass(model, inputs, most_rows=2)
    assert model.training
    summed = torch.nn.Module.__call__(model.eval(), *inputs)
    assert loss == pytest.approx(summed.item() / inputs[0].numel(), rel=1e-6)
