"""The trainer as a command, on several NCCL ranks that share one GPU.

Ranks are slow to start, so each test does much. The run on one rank that they are compared with takes passes of the
same shape, so it needs no other kernels, and in FP8 it has the same scales.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from speedrun.state import checkpoints

import toy

pytestmark = pytest.mark.gpu

DEVICE, BACKEND = torch.device("cuda", 0), "nccl"


@pytest.fixture
def start():
    """Starts torchrun with this many ranks, and ends it if the test does not."""
    jobs = []

    def start_job(count, settings, *options):
        launcher = [*toy.on_ranks(count), *options, "--no-python", toy.ROOT / "benchmarks" / "as_a_node.sh"]
        env = toy.environment(CUDA_VISIBLE_DEVICES=os.getenv("CUDA_VISIBLE_DEVICES", "0"), PYTHON_EXEC=sys.executable)
        jobs.append(toy.start_training(settings, launcher, env=env))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.terminate()


def finish(job, starts, exit_code=0):
    """`starts` has the rank count of each start that the job must have made."""
    result = toy.finish(job)
    assert result.returncode == exit_code, result.stderr
    assert re.findall(rf"(\d+) x .*, {BACKEND},", result.stdout) == list(map(str, starts)), result.stderr
    return result


def rank_1_of(job):
    """Its process, or None while it has none."""
    for child in psutil.Process(job.pid).children():
        with suppress(psutil.Error):  # it has just ended
            if child.environ().get("RANK") == "1":
                return child
    return None


def logged_steps(settings):
    return len(toy.losses(settings, "train_loss"))


def saved_steps(settings):
    return sorted(checkpoints.listed(Path(settings["out_dir"])))


def assert_equals_one_rank(settings):
    """The optimizers ignore a gradient's scale, so only its norm shows that every rank's part is in the sum."""
    alone = settings | {"out_dir": f"{settings['out_dir']}_alone", "resume": False, "save_every": 0}
    toy.train_here(alone, DEVICE)
    assert [row["step"] for row in toy.rows(settings)] == [row["step"] for row in toy.rows(alone)]
    for kind in ("train_loss", "val_loss"):
        assert toy.losses(settings, kind) == pytest.approx(toy.losses(alone, kind), abs=0.015)
    assert toy.losses(settings, "grad_norm") == pytest.approx(toy.losses(alone, "grad_norm"), rel=0.05)
    assert weight_changes(settings) == pytest.approx(weight_changes(alone), rel=0.05)


def weight_changes(settings):
    before, after = toy.golden_weights(), toy.final_weights(settings)
    return {name: (after[name].float() - before[name].float()).norm().item() for name in after}


def test_two_ranks_restart_after_a_kill_and_stop_on_a_signal_and_eight_resume(start, tmp_path):
    """The rates are constant, so the first job needs no end, and no signal can come too late."""
    endless = {"steps": 10000, "cooldown_frac": 0, "repeat_data": True}
    settings = toy.golden_run(tmp_path, **endless, microbatch_seqs=1, save_every=3, keep_checkpoints=100)
    job = start(2, settings, "--max-restarts=1")
    toy.wait_for(lambda: saved_steps(settings), job)
    first_checkpoint = checkpoints.listed(tmp_path / "run")[3]
    written_at = first_checkpoint.stat().st_mtime_ns
    killed = rank_1_of(job)
    killed.kill()

    toy.wait_for(lambda: rank_1_of(job) not in (None, killed), job)
    steps_before_restart = logged_steps(settings)
    toy.wait_for(lambda: logged_steps(settings) > steps_before_restart, job)
    rank_1_of(job).terminate()
    stopped = finish(job, starts=[2, 2], exit_code=1)
    assert f"exitcode: {128 + signal.SIGTERM}" in stopped.stderr, stopped.stderr  # torchrun's report of a rank's code
    assert first_checkpoint.stat().st_mtime_ns == written_at  # it resumed, and did not begin again
    stopped_at = logged_steps(settings)
    assert saved_steps(settings)[-1] == stopped_at
    last_checkpoint = checkpoints.listed(tmp_path / "run")[stopped_at]
    written_at = last_checkpoint.stat().st_mtime_ns

    settings |= {"steps": stopped_at + 4, "resume": True}
    finish(start(8, settings), starts=[8])
    assert last_checkpoint.stat().st_mtime_ns == written_at
    assert saved_steps(settings)[-1] == settings["steps"]
    assert_equals_one_rank(settings)


def test_a_run_that_fits_under_a_cap_can_save(start, tmp_path):
    """The matrices take 324 MiB. A step needs about three times that, and a save that gathered on the GPU, four."""
    sizes = {"num_layers": 12, "model_dim": 768, "seq_len": 64, "batch_tokens": 128, "val_tokens": 128}
    settings = toy.tiny_run(tmp_path, **sizes, steps=3, lean=True, memory_cap_gb=1.3)
    finish(start(2, settings), starts=[2])
    assert max(toy.losses(settings, "peak_mib")) < 1.3 * 1024
    saved = checkpoints.load(checkpoints.listed(tmp_path / "run")[3])
    momenta = [state["momentum"] for state in saved["optimizer"].values() if "momentum" in state]
    assert len(momenta) == 12 * 6 and all(momentum.any() for momentum in momenta)


@pytest.mark.usefixtures("needs_fp8")
def test_two_ranks_in_fp8_equal_one(start, tmp_path):
    """At the full rates, any change of rounding moves the fifth step's gradient norm by up to 5% either way."""
    settings = toy.golden_run(tmp_path, fp8=True, steps=5, microbatch_seqs=4, warmup_steps=20)
    finish(start(2, settings), starts=[2])
    assert len(toy.losses(settings, "fp8_saturated")) == 5
    assert_equals_one_rank(settings)


def test_two_deterministic_ranks_end_with_the_same_weights_under_either_cache(start, tmp_path):
    packed = toy.repeating_run(tmp_path, DEVICE)
    dense = packed | {"ffn_cache": "dense", "out_dir": f"{tmp_path}/dense"}
    for job in [start(2, packed), start(2, dense)]:
        finish(job, starts=[2])
    toy.assert_identical(packed, dense)
