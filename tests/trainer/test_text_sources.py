"""Which text is trained on, which is validated on, and what the user is told."""

import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from xopen import xopen

import train_gpt
from speedrun.config import read_settings
from speedrun.data import sources, tokenize_text
from speedrun.shards import find_shards

import toy

CARD = "---\nlicense: mit\n---\nAbout this data set.\n"


class Result(NamedTuple):
    training: list[str]  # documents
    validation: list[str]
    out: str
    err: str


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with xopen(name, "wt", threads=0) as file:
            file.write(json.dumps({"text": text}) if ".jsonl" in name else text)


def documents_in(pattern):
    text = b"".join(bytes(shard.read(0, shard.tokens).tolist()) for shard in find_shards(pattern)).decode()
    return [document for document in text.split("\0") if document]


@pytest.fixture
def tokenize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(files, words, val_tokens=4):
        write(files)
        flags = ["--val_tokens", str(val_tokens)] if val_tokens else []
        tokenize_text.main([*shlex.split(words), "--bytes", "--out_dir", "out", *flags])
        return Result(documents_in("out/train_*.bin"), documents_in("out/val_*.bin"), *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("en/train/0.jsonl.gz", "en/dev/0.jsonl.gz", "en/test/train-ride.jsonl.gz"),
        ("Stories-Train.txt", "Stories-Valid.txt", "wiki.test.txt"),
        ("train_test_split/train1.txt", "train_test_split/val1.txt", "train_test_split/holdout.txt"),
    ],
)
def test_a_data_sets_folder_gives_each_split_its_role(tokenize, names):
    files = dict(zip(names, ["to learn", "to validate", "to test"], strict=True))
    files |= {"README.md": CARD, "en/README.md": CARD, "LICENSE.txt": "the license"}
    result = tokenize({f"set/{name}": text for name, text in files.items()}, "set")
    assert (result.training, result.validation) == (["to learn"], ["to validate"])
    assert f"validation is set/{names[1]}" in result.out
    assert all(f"set/{name}" in result.err for name in (names[2], "README.md", "en/README.md", "LICENSE.txt"))
    assert sources.find_files([Path("set")]).files == [Path("set", names[1])]  # as evaluate.py asks


def test_a_test_split_is_validated_on_only_when_that_is_asked(tokenize):
    files = {"set/train.txt": "some text to learn", "set/test.txt": "to test"}
    result = tokenize(files, "set")
    assert (result.training, result.validation) == ([" text to learn"], ["some"])
    assert "validation is the start of the text" in result.out and "not set/test.txt" in result.err
    assert sources.find_files([Path("set")]).files == [Path("set/test.txt")]


def test_files_that_are_named_are_read_with_a_warning(tokenize):
    files = {"set/README.md": CARD, "set/test.txt": "to test", "set/train.txt": "to learn", "v.txt": "to validate"}
    result = tokenize(files, "set/README.md set/test.txt set/train.txt --val_paths v.txt")
    assert result.training == [CARD, "to test", "to learn"]
    assert "warning: set/test.txt may be held-out" in result.err and "warning: set/README.md looks" in result.err


def test_articles_on_trains_and_tests_are_not_splits(tokenize):
    titles = ["Apple", "Bread", "Cheese", "Dough", "Night train", "Turing test"]
    result = tokenize({f"in/{title}.txt": title for title in titles} | {"v.txt": "held out"}, "in --val_paths v.txt")
    assert result.training == titles and "warning: in/Turing test.txt may be held-out" in result.err


def test_validation_text_is_never_trained_on_and_is_kept_whole(tokenize):
    held_out = "held out " * 300
    files = {"in/a.txt": "to learn", "in/b.txt": held_out, "in/b.txt.gz": held_out}
    result = tokenize(files, "in --val_paths in/b.txt.gz --shard_tokens 5", val_tokens=None)
    assert (result.training, result.validation) == (["to learn"], [held_out])
    assert "in/b.txt is validated on, so it is not trained on" in result.err
    settings = read_settings(train_gpt.Settings, shlex.split(result.out.partition("train with:")[2]))
    assert settings.val_tokens == 2048 < find_shards(settings.val_files)[0].tokens


@pytest.mark.parametrize("words", ["in", "in/a.txt.zst in/a.txt in/a.txt.gz"])
@pytest.mark.parametrize("plain_chars", [0, 1000, 1 << 16, 100_000])
def test_copies_and_a_half_unpacked_file_give_the_text_once(tokenize, words, plain_chars):
    text = "word " * 20_000
    files = {"in/a.txt": text[:plain_chars], "in/a.txt.gz": text, "in/a.txt.zst": text, "v.txt": "held out"}
    result = tokenize(files, f"{words} --val_paths v.txt")
    assert result.training == [text] and result.err.count("has all of its text") == 2


def test_files_of_one_name_and_different_text_are_both_read(tokenize):
    result = tokenize({"in/a.txt": "first", "in/a.txt.gz": "second", "v.txt": "held out"}, "in --val_paths v.txt")
    assert result.training == ["first", "second"] and "hold different text" in result.err


@pytest.mark.parametrize(
    ("flag", "training", "said"),
    [
        ("", ["one<|endoftext|>two"], "pass --split_at '<|endoftext|>'"),
        ("--split_at '<|endoftext|>'", ["one", "two"], ""),
        ("--split_at '<eos>'", ["one<|endoftext|>two"], "check its spelling"),
    ],
)
def test_splitting_at_a_separator_is_offered(tokenize, flag, training, said):
    result = tokenize({"a.txt": "one<|endoftext|>two", "v.txt": "held out"}, f"a.txt --val_paths v.txt {flag}")
    assert result.training == training
    assert said in result.err if said else not result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.txt --val_paths ./a.txt", "a.txt cannot be both trained and validated on"),
        ("a.txt --val_paths blank.txt", "the validation text is 0 tokens"),
        ("blank.txt --val_paths a.txt", "the files to train on hold no text"),
        ("a.txt --val_paths absent.txt", "absent.txt is not there"),
        ("a.txt --text_key body", "--text_key body does not apply, since a.txt is read as plain text"),
        ("set/a.csv --split_at x", "--split_at applies to plain text"),
        ("a.txt --split_at ''", "--split_at is empty"),
        ("set", "apart from set/README.md; pass --suffixes with some of: csv$"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(tokenize, words, cause):
    files = {"a.txt": "some text", "blank.txt": "\n", "set/a.csv": "text\nsome text\n", "set/README.md": "About."}
    with pytest.raises(SystemExit, match=cause):
        tokenize(files, words)
    assert not list(Path().glob("out/*"))


def test_the_command_runs_as_a_module_without_the_clone(tmp_path):
    (tmp_path / "speedrun").symlink_to(toy.ROOT / "speedrun")  # an install has this, and no data/
    (tmp_path / "a.csv").write_text('id,body\n1,held\n2,"to learn, too"\n')
    flags = "a.csv --text_key body --bytes --val_tokens 4 --out_dir out".split()
    result = toy.finish(toy.start(sys.executable, "-m", "speedrun.data.tokenize_text", *flags, cwd=tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert documents_in(f"{tmp_path}/out/train_*.bin") == ["to learn, too"]
