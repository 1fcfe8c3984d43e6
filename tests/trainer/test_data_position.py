"""A resumed run finds the very shard that it stopped in."""

import shutil

import numpy as np
import pytest

from speedrun.data import batches
from speedrun.errors import Refusal
from speedrun.shards import open_shard, write_shard


def write_sets(folder, **first_tokens):
    for name, first in first_tokens.items():
        (folder / name).mkdir(parents=True)
        write_shard(folder / name / "train_1.bin", first + np.arange(25))
    return f"{folder}/*/train_*.bin"


def rest(pattern, done, position):
    plan = batches.plan_batches(pattern, 10, 6, repeat=True, done=done, position=position)
    return [(batch.shard.path.parent.name, batch.offset) for batch in plan]


def position_after(pattern, done):
    return list(batches.plan_batches(pattern, 10, 6, repeat=True))[done - 1].position_after(10)


@pytest.mark.parametrize("first_tokens", [{"books": 0, "code": 1}, {"once": 0, "twice": 0}], ids=["other", "equal"])
def test_shards_of_one_name_and_length_are_told_apart_after_a_move(tmp_path, first_tokens):
    pattern = write_sets(tmp_path / "here", **first_tokens)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    for done in range(1, 6):
        moved = f"{tmp_path}/there/*/train_*.bin"
        assert rest(moved, done, position_after(pattern, done)) == rest(pattern, 0, None)[done:]


def test_content_counts_before_the_folders_name(tmp_path):
    position = position_after(write_sets(tmp_path / "here", a=0, b=1), 1)
    assert rest(write_sets(tmp_path / "swapped", a=1, b=0), 1, position)[0] == ("b", 10)
    with pytest.raises(Refusal, match="remade/a/train_1.bin holds other tokens"):
        rest(write_sets(tmp_path / "remade", a=2), 1, position)


def test_a_position_of_format_1_is_refused_only_if_it_is_ambiguous(tmp_path):
    pattern = write_sets(tmp_path, books=0, code=1)
    position = {"shard": "train_1.bin", "shard_tokens": 25, "offset": 10}
    with pytest.raises(Refusal, match="may be .*books/train_1.bin or .*code/train_1.bin"):
        rest(pattern, 3, position)
    assert rest(f"{tmp_path}/code/*", 3, position)[0] == ("code", 10)


def test_a_large_shards_fingerprint_covers_both_ends(tmp_path):
    tokens, found = np.zeros(200_000, int), set()
    for place in (0, -1, 0):
        tokens[place] += 1
        write_shard(tmp_path / "a", tokens)
        found.add(open_shard(tmp_path / "a").fingerprint)
    assert len(found) == 3
