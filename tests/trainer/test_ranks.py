"""Many ranks and nodes compute what one rank does, and fail together."""

import socket
import sys

import psutil
import pytest

import toy

SHORT = {"steps": 3, "val_every": 1, "lean": True}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    settings = toy.tiny_run(tmp_path_factory.mktemp("one_rank"), **SHORT)
    toy.train_here(settings)
    return settings


def assert_matches(settings, one_rank):
    for kind in ("train_loss", "val_loss"):
        assert toy.losses(settings, kind) == pytest.approx(toy.losses(one_rank, kind), abs=0.005)
    ours, theirs = (
        {name: weight.float().norm().item() for name, weight in toy.final_weights(run).items()}
        for run in (settings, one_rank)
    )
    assert ours == pytest.approx(theirs, rel=0.05)


def start_nodes(settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    return [toy.start_training(settings, toy.torchrun(*meeting, f"--node_rank={node}")) for node in (0, 1)]


def test_eight_ranks(one_rank, tmp_path):
    """There are more ranks than matrices of any shape, and 11 validation rows leave some ranks none."""
    settings = toy.tiny_run(tmp_path, **SHORT)
    result = toy.train(settings, toy.on_forked_ranks(8), env=toy.environment_with_root())
    assert result.stdout.count("step:3/3 val_loss:") == 1
    assert_matches(settings, one_rank)


def test_two_nodes_match_and_exit_when_a_rank_dies(one_rank, tmp_path):
    """The same trained weights validate to the same loss, too, with another microbatch and fewer shards."""
    settings = toy.tiny_run(tmp_path, **SHORT)
    assert [toy.finish(node).returncode for node in start_nodes(settings)] == [0, 0]
    assert_matches(settings, one_rank)

    settings |= {"out_dir": tmp_path / "more", "init_from": one_rank["out_dir"], "microbatch_seqs": 2}
    settings |= {"train_files": tmp_path / "train_2.bin", "steps": 10000, "repeat_data": True}
    first, second = start_nodes(settings)
    metrics = tmp_path / "more" / "metrics.jsonl"
    toy.wait_for(lambda: metrics.exists() and "train_loss" in metrics.read_text(), first)
    psutil.Process(second.pid).children()[0].kill()
    result = toy.finish(first)
    assert result.returncode != 0 and toy.finish(second).returncode != 0
    assert "error: lost another rank" in result.stderr and 'train_gpt.py", line' not in result.stderr
    assert toy.losses(settings, "val_loss")[0] == pytest.approx(toy.losses(one_rank, "val_loss")[-1], abs=1e-5)


@pytest.mark.parametrize("on_every_rank", [True, False])
def test_a_refusal_is_printed_once(tmp_path, on_every_rank):
    settings = toy.tiny_run(tmp_path, batch_tokens=56 if on_every_rank else 64)
    toy.write_tokens(tmp_path / "train_1.bin", 300, 0, 1000)  # only rank 1 reads through this one
    result = toy.finish(toy.start_training(settings, toy.on_ranks(2)))
    (line,) = [line for line in result.stderr.splitlines() if "error: " in line]
    assert ("7 rows does not divide among 2 ranks" if on_every_rank else "beyond vocab_size") in line
    assert result.returncode != 0 and 'train_gpt.py", line' not in result.stderr
    assert not (tmp_path / "run").exists()


def test_no_gloo_thread_outlives_the_group():
    """One that does aborts about one exit in fifty. It depends on the order of imports, so it needs a new process."""
    script = """
import pathlib, torch
from speedrun import ranks
def gloo_threads():
    return sum("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
with ranks.joined(torch.device("cpu")):
    torch.optim.AdamW([torch.ones(1)])
    assert gloo_threads()
assert not gloo_threads()
"""
    result = toy.finish(toy.start(sys.executable, "-c", script, cwd=toy.ROOT))
    assert result.returncode == 0, result.stderr
