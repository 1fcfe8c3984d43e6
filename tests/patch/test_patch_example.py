"""The T5 example, on a toy model and tokenizer in place of the download."""

import re
import string

import pytest
import tokenizers
import transformers
from patch_support import build

from examples import finetune_t5


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    build("t5").save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: index for index, letter in enumerate(string.ascii_lowercase)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    return ["--model", str(folder), "--steps", "2", "--batch-size", "1", "--device", "cpu"]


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
