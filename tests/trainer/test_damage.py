"""Damaged checkpoints, and disks that are full."""

import random
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch

import sample
import train_gpt
from speedrun import errors
from speedrun.state import checkpoints, progress

import toy

SHORT = {"steps": 2, "save_every": 1, "vocab_size": 256}
DAMAGES = {
    "cut short": lambda data: data[:5000],
    "zeros inside": lambda data: data[:500_000] + bytes(1 << 16) + data[500_000 + (1 << 16) :],
    "a bit of the pickle": lambda data: data.replace(b"train_time_s", b"train_time_r", 1),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    settings = toy.tiny_run(tmp_path_factory.mktemp("whole"), **SHORT)
    toy.train_here(settings)
    return settings


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(whole, tmp_path, capsys, refusal, damage):
    run = shutil.copytree(whole["out_dir"], tmp_path / "run")
    before, newest = checkpoints.listed(run).values()
    newest.write_bytes(DAMAGES[damage](newest.read_bytes()))
    warning = f"warning: {newest} is damaged"

    sample.main([str(before), "--tokens", "3"])
    text = capsys.readouterr().out
    sample.main([str(run), "--tokens", "3"])
    assert capsys.readouterr() == (text, f"{warning}, so the weights are those of step 1\n")

    new = toy.tiny_run(tmp_path, **SHORT, out_dir=str(tmp_path / "new"))
    assert f"{newest} is damaged, or is not" in refusal(*toy.flags(new), "--init_from", newest)
    model = train_gpt.build_model(train_gpt.Settings(**new, init_from=str(run)), toy.CPU)
    torch.testing.assert_close(model.state_dict(), checkpoints.load(before)["model"], rtol=0, atol=0)
    assert warning in capsys.readouterr().err

    settings = toy.tiny_run(tmp_path, **SHORT, resume=True)
    toy.train_here(settings)
    assert f"{warning}\nresuming after step 1" in capsys.readouterr().out
    torch.testing.assert_close(toy.final_weights(settings), toy.final_weights(whole), rtol=0, atol=0)

    for path in (before, newest):
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert "every checkpoint" in refusal(*toy.flags(settings))


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    """In a file this small, most bits are in the archive's own headers, which no checksum covers."""
    content = {"step": 1, "model": {"a": torch.arange(40.0), "b": torch.ones(3, 5)}}
    path = checkpoints.save(tmp_path, content, keep=1)
    data, found = path.read_bytes(), 0
    for bit in random.Random(0).sample(range(8 * len(data)), 600):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            torch.testing.assert_close(checkpoints.load(path), content | {"format": checkpoints.FORMAT}, rtol=0, atol=0)
        except checkpoints.Damaged:
            found += 1
    assert 0 < found < 600


def test_weights_that_were_saved_without_checksums_load(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"embed.weight": torch.ones(2)}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert checkpoints.read_weights(tmp_path / "a.pt")[0]["embed.weight"].tolist() == [1, 1]


def test_a_disk_that_is_full_at_the_start(tmp_path, refusal):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "log.txt").symlink_to("/dev/full")
    line = refusal(*toy.flags(toy.tiny_run(tmp_path)))
    assert f"cannot write {tmp_path}/run/log.txt: No space left on device; make room" in line


def test_a_disk_that_fills_while_logging(whole, tmp_path, refusal, monkeypatch):
    settings, save = toy.tiny_run(tmp_path, **SHORT), progress.State.save
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_and_fill(state):
        path = save(state)
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path(path).with_name("log.txt").stat().st_size + 9, limits[1]))
        return path

    with monkeypatch.context() as patch:
        patch.setattr(progress.State, "save", save_and_fill)
        try:
            line = refusal(*toy.flags(settings))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {tmp_path}/run/log.txt: File too large; make room on that disk and pass --resume true" in line
    toy.train_here(settings | {"resume": True})
    assert toy.losses(settings) == toy.losses(whole)


def test_no_room_even_for_a_temporary_file(tmp_path):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    result = toy.finish(toy.start_training(toy.tiny_run(tmp_path), [sys.executable, "-B"], preexec_fn=no_room))
    (line,) = result.stderr.splitlines()
    assert (
        result.returncode == 1 and "No usable temporary directory" in line and "name another folder in TMPDIR" in line
    )


def test_a_compilers_full_cache_is_one_line():
    wrapped = RuntimeError("backend='inductor' raised:\nOSError: [Errno 28] No space left on device")
    with pytest.raises(SystemExit, match="^error: cannot write to /.*: No space left.*TRITON_CACHE_DIR at another$"):
        with errors.exit_on_refusal():
            raise wrapped
