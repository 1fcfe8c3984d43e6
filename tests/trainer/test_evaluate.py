"""Evaluation without training."""

import gzip
import json
import math

import numpy as np
import pytest
import torch

import evaluate
import sample
import train_gpt
from speedrun.data.tokenizer import gpt2
from speedrun.shards import write_shard

import toy


@pytest.fixture
def figures(capsys):
    def run(*words):
        capsys.readouterr()
        evaluate.main([*map(str, words), "--json"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def guessing(path, vocab_size, favourite=0, bias=0.0):
    """A state dict, as DDP names it, whose logits are `bias` for one id and 0 for the others, whatever it reads."""
    settings = train_gpt.Settings(**toy.TINY | {"vocab_size": vocab_size}, compile=False)
    weights = train_gpt.GPT(settings, None).state_dict()
    weights["proj.bias"][favourite] = bias
    torch.save({f"module.{name}": value for name, value in weights.items()}, path)
    return path


def test_a_run_gets_the_validation_loss_that_it_logged(tmp_path, figures, capsys):
    settings = toy.tiny_run(tmp_path)
    toy.train_here(settings)
    (row,) = figures(settings["out_dir"])
    assert row["loss"] == pytest.approx(toy.losses(settings, "val_loss")[-1], abs=2e-4) and row["loss"] < 4
    assert (row["tokens"], row["bits_per_byte"]) == (88, None)
    assert figures(settings["out_dir"], tmp_path / "val_0.bin")[0]["tokens"] == 199
    evaluate.main([settings["out_dir"]])
    printed = capsys.readouterr()
    assert printed.out.split()[-5:] == ["88", "-", f"{row['loss']:.5f}", f"{math.exp(row['loss']):.3f}", "-"]
    assert "no bits per byte, as the model has 64 ids" in printed.err


def test_figures_on_text_are_those_worked_out_by_hand(tmp_path, figures):
    (tmp_path / "a.txt").write_bytes("\ufeffxxé\r\nx".encode())  # six bytes, of which three are x
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "ab"}\n{"text": "x"}\n'))
    model = guessing(tmp_path / "model.pt", 256, ord("x"), 20.0)  # the soft cap makes 12 of that
    other = math.log(255 + math.exp(12))
    nats = [6 * other - 3 * 12, 4 * other - 12]  # the second document's separator is predicted, and is no byte
    rows = figures(model, tmp_path / "a.txt", tmp_path / "b.jsonl.gz", "--seq_len", 4)
    assert [(row["tokens"], row["bytes"]) for row in rows] == [(6, 6), (4, 3), (10, 9)] and rows[2]["data"] == "all"
    for row, total in zip(rows, [*nats, sum(nats)], strict=True):
        assert row["loss"] == pytest.approx(total / row["tokens"], rel=1e-5)
        assert row["perplexity"] == pytest.approx(math.exp(total / row["tokens"]), rel=1e-4)
        assert row["bits_per_byte"] == pytest.approx(total / math.log(2) / row["bytes"], rel=1e-5)


def test_a_separator_ends_a_document_and_is_not_scored(tmp_path, figures):
    (tmp_path / "a.txt").write_text("abENDc")
    (row,) = figures(guessing(tmp_path / "model.pt", 256), tmp_path / "a.txt", "--split_at", "END")
    assert (row["tokens"], row["bytes"]) == (4, 3)


def test_text_and_its_shard_have_the_same_bits_per_byte(hub, tmp_path, figures):
    text, vocabulary = "in the café, the théière", gpt2()
    ids = vocabulary.encode(text)
    (tmp_path / "a.txt").write_text(text)
    write_shard(tmp_path / "shard", np.array([vocabulary.separator, *ids]))
    write_shard(tmp_path / "other.bin", np.array([1, 2, vocabulary.size]))
    paths = [tmp_path / name for name in ("a.txt", "shard", "oth*.bin")]
    *same, other, total = figures(guessing(tmp_path / "model.pt", 320), *paths)
    size = len(text.encode())
    assert len(ids) < len(text) < size and other["bits_per_byte"] is total["bits_per_byte"] is None
    for row in same:
        assert (row["tokens"], row["bytes"], row["perplexity"]) == (len(ids), size, pytest.approx(320, rel=1e-5))
        assert row["bits_per_byte"] == pytest.approx(math.log2(320) * len(ids) / size)


def test_each_token_is_predicted_once_however_the_input_is_cut(monkeypatch):
    monkeypatch.setattr(evaluate, "PASS_TOKENS", 12)
    random = np.random.RandomState(0)
    for count, seq_len, most in random.randint([0, 1, 1], [70, 16, 80], (300, 3)).tolist():
        blocks = np.split(np.arange(count, dtype=np.uint16), np.sort(random.randint(0, count + 1, 4)))
        rows = [row for each in evaluate.passes(blocks, seq_len, most) for row in each.transpose(0, 1).tolist()]
        starts = range(0, end := min(count - 1, most), seq_len)
        spans = [range(at, min(at + seq_len, end)) for at in starts]
        assert rows == [[list(span), [token + 1 for token in span]] for span in spans]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bytes.pt empty.txt", "holds nothing to predict"),
        ("bytes.pt absent_*.bin", "matches no file"),
        ("bytes.pt wide.bin", "token id 300"),
        ("bytes.pt text.bin", "is not a token shard"),
        ("bytes.pt .", "holds shards"),
        ("bytes.pt a.txt --tokens 0", "at least 1"),
        ("bytes.pt a.txt --text_key body", "a.txt is read as plain text"),
        ("bytes.pt low.bin --text_key body", "does not apply to shards"),
        ("bytes.pt low.bin --split_at END", "no input is that"),
        ("small.pt a.txt", "neither bytes nor GPT-2 tokens"),
        ("nan.pt a.txt", "not finite"),
    ],
)
def test_bad_input_is_refused_by_its_cause(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    for arguments in (("bytes.pt", 256), ("small.pt", 64), ("nan.pt", 256, 0, math.nan)):
        guessing(*arguments)
    for name, text in {"empty.txt": "\n", "a.txt": "some text", "text.bin": "some text"}.items():
        (tmp_path / name).write_text(text)
    for name in ("wide.bin", "val_0.bin"):
        write_shard(tmp_path / name, np.array([1, 300]))
    write_shard(tmp_path / "low.bin", np.array([1, 2]))
    with pytest.raises(SystemExit, match=cause):
        evaluate.main(words.split())


def test_a_run_with_switches_that_need_lean_loads(tmp_path):
    settings = toy.tiny_run(tmp_path, steps=1, lean=True, attention_cache="recompute", fp8=True)
    toy.train_here(settings)
    model, _ = sample.load_model(settings["out_dir"])
    assert torch.equal(model.proj.weight.cpu(), toy.final_weights(settings)["proj.weight"])


class Looped(train_gpt.GPT):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        del self.blocks[1:]

    def trunk(self, tokens):
        return self.blocks[0](super().trunk(tokens))


class NarrowEmbedding(train_gpt.GPT):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.embed = torch.nn.Embedding(256, 32).bfloat16()
        self.norm1 = train_gpt.Linear(32, 128)


class OtherNames(train_gpt.GPT):
    """It has no embed.weight, a padded head, and rotary frequencies that it saves."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.embed = torch.nn.Sequential(self.embed)
        self.proj = train_gpt.Linear(128, 320, zero=True)
        rotary = self.blocks[0].attn.rotary
        rotary.register_buffer("angular_freq", rotary.angular_freq)


@pytest.mark.parametrize("edited", [Looped, NarrowEmbedding, OtherNames])
def test_an_edited_model_loads_what_it_saved(tmp_path, monkeypatch, figures, edited):
    for module in (train_gpt, sample):
        monkeypatch.setattr(module, "GPT", edited)
    settings = toy.tiny_run(tmp_path, steps=1, vocab_size=256, num_layers=2, val_tokens=16)
    toy.train_here(settings)
    (row,) = figures(settings["out_dir"])
    assert row["loss"] == pytest.approx(toy.losses(settings, "val_loss")[-1], abs=2e-3)
    sample.main([settings["out_dir"], "--tokens", "1"])

    weights = toy.final_weights(settings)
    torch.save(weights, tmp_path / "bare.pt")
    for source in (settings["out_dir"], str(tmp_path / "bare.pt")):
        model = train_gpt.build_model(train_gpt.Settings(**settings, init_from=source), toy.CPU)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_state_dict_whose_sizes_cannot_be_guessed_is_refused_without_the_trainers_flags(tmp_path):
    torch.save({"embed.weight": torch.ones(256, 32), "blocks.0.gains": torch.ones(1)}, tmp_path / "narrow.pt")
    with pytest.raises(SystemExit, match="model_dim 32 is not a multiple of the head size, 128; give a checkpoint"):
        evaluate.main([str(tmp_path / "narrow.pt")])
