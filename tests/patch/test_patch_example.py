"""The examples, on toy models and a toy tokenizer in place of downloads."""

import re
import string

import pytest
import tokenizers
import transformers
from patch_support import build

from examples import finetune_lora, finetune_t5


def save(family, folder):
    build(family).save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: index for index, letter in enumerate(string.ascii_lowercase)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return [
        "--model",
        save("t5", tmp_path_factory.mktemp("t5")),
        "--steps",
        "2",
        "--batch-size",
        "1",
        "--device",
        "cpu",
    ]


def test_same_losses_and_fewer_bytes(options, capsys):
    finetune_t5.main(options)
    printed = capsys.readouterr().out
    assert printed.count("Largest loss difference: 0\n") == 2
    without_dropout, with_dropout = map(float, re.findall(r"hidden tensors: .*, (\S+) x fewer", printed))
    assert without_dropout == pytest.approx(1 / (0.5 + 1 / 32), rel=0.05)  # random weights are half nonzero
    assert 1.2 < with_dropout < without_dropout


@pytest.mark.parametrize(("contents", "cause"), [(b"too short", "lower --steps"), (b"\xff\xfe", "can't decode")])
def test_bad_text_is_refused(options, tmp_path, capsys, contents, cause):
    (tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(SystemExit) as refusal:
        finetune_t5.main([str(tmp_path / "text.txt"), *options])
    assert cause in f"{refusal.value} {capsys.readouterr().err}"


def test_lora_learns_on_the_fused_path_and_saves_its_adapter(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("abcdefgh" * 32, encoding="utf-8-sig")
    command = [save("nemotron_h/moe", tmp_path / "model"), str(tmp_path / "text.txt"), "--out", str(tmp_path / "out")]
    finetune_lora.main([*command, "--steps", "4", "--tokens", "64", "--lr", "0.01", "--device", "cpu"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 4 and losses[-1] < losses[0] and printed.count(" fused ") == 2
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
    for refused, cause in (command, "exists"), (command[:2], "lower --steps"):
        with pytest.raises(SystemExit):
            finetune_lora.main(refused)
        assert cause in capsys.readouterr().err
