"""The trainer, with ranks that take turns to fail as they save. Each start of a job meets the next fault."""

import os
import signal
import time

import train_gpt
from speedrun import ranks
from speedrun.state import progress

FAULTS = ["killed before saving", *["killed"] * 9, "frozen", "stuck"]
save = progress.State.save


def save_and_fail(state):
    start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    fault = FAULTS[start] if start < len(FAULTS) and ranks.rank() != start % 2 else ""
    if fault == "killed before saving":
        os.kill(os.getpid(), signal.SIGKILL)
    path = save(state)
    if fault == "stuck":
        time.sleep(300)
    elif fault:
        os.kill(os.getpid(), signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
    return path


if __name__ == "__main__":
    progress.State.save = save_and_fail
    train_gpt.main()
