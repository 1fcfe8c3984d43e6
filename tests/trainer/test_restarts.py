"""One job under torchrun --max-restarts, in which every start but the last meets a fault."""

import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from speedrun import ranks
from speedrun.distributed import rendezvous
from speedrun.errors import Refusal

import failing_trainer
import toy

RESTARTS = len(failing_trainer.FAULTS)
STEPS, TIMEOUT = RESTARTS, 4


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restarts")
    settings = toy.tiny_run(folder, steps=STEPS, save_every=1, val_every=0, rank_timeout=TIMEOUT, **toy.UNTRACED)
    launcher = [*toy.on_forked_ranks(2), f"--max-restarts={RESTARTS}"]
    process = toy.start(*launcher, failing_trainer.__file__, *toy.flags(settings), env=toy.environment_with_root())
    deadline, errors = threading.Timer(240, process.terminate), []
    deadline.start()
    for line in process.stderr:
        errors.append(line)
        if "kept the others waiting" in line:  # torchrun gives a frozen rank 30 seconds before it does this
            for rank in psutil.Process(process.pid).children(recursive=True):
                if rank.status() == psutil.STATUS_STOPPED:
                    rank.kill()
    deadline.cancel()
    result = toy.finish(process)
    assert result.returncode == 0, "".join(errors)
    return settings, result.stdout, "".join(errors)


def test_every_restart_resumes(job, tmp_path):
    settings, out, _ = job
    assert out.count("starting from step 0") == 1
    assert re.findall(r"resuming after step (\d+)", out) == [str(step) for step in range(1, STEPS)]
    unbroken = settings | {"out_dir": str(tmp_path), "save_every": 0}
    toy.train_here(unbroken)
    for kind in ("train_loss", "val_loss"):
        assert toy.losses(settings, kind) == pytest.approx(toy.losses(unbroken, kind), abs=0.01)


def test_a_frozen_or_stuck_rank_is_named_once(job):
    named = re.findall(rf"error: (.*) on {re.escape(socket.gethostname())} kept the others waiting for 4 s", job[2])
    assert named == ["rank 1", "rank 0"]


def test_ranks_that_come_before_rank_0_pass_over_the_starts_of_the_dead():
    store = dist.HashStore()
    with pytest.raises(Refusal, match="ranks 1, 2 did not join within 0.05 s"):
        rendezvous.next_start(store, 0, 3, timeout=0.05)
    with ThreadPoolExecutor(2) as pool:
        for start in (2, 3):
            early = [pool.submit(rendezvous.next_start, store, rank, 3, 60) for rank in (1, 2)]
            time.sleep(0.05)
            assert [rendezvous.next_start(store, 0, 3, 60), *(rank.result() for rank in early)] == [start] * 3
    with pytest.raises(Refusal, match="rank 0 did not join"):
        rendezvous.next_start(store, 1, 3, timeout=0.05)


def test_the_watchdog_sees_collectives(device):
    with ranks.joined(torch.device(device)):
        before = ranks.collectives_started()
        assert ranks.gather([3, 4]).tolist() == [[3, 4]] and ranks.gather_objects("mine") == ["mine"]
        assert ranks.collectives_started() == before  # one rank has nobody to ask
        dist.all_reduce(torch.zeros(1, device=device))
        assert ranks.collectives_started() == before + 1


def test_a_new_start_does_not_see_the_nccl_timeout_of_the_last():
    store = dist.HashStore()
    store.set("exception_dump", "\0\0\0\0")  # as ProcessGroupNCCL leaves it
    with ranks.joined(toy.CPU, store):
        assert not store.check(["exception_dump"])
