"""What ./run.sh does with a training config: check the machine, fetch FineWeb, start torchrun on every GPU."""

import logging
import signal
import sys

import torch
import torch.distributed.run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

import train_gpt
from speedrun.config import read_settings
from speedrun.data import fineweb
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.hardware import machine
from speedrun.state import progress


def torchrun(rank_count: int, flags: list[str]) -> int:
    """The exit code. A rank has said what went wrong, so torchrun's own report and traceback are left out."""
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)
    options = [f"--nproc_per_node={rank_count}"]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, which torchrun would undo
        options.append("--signals_to_handle=SIGTERM,SIGINT,SIGQUIT")
    meeting = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]  # on any free port
    try:
        torch.distributed.run.main([*options, *meeting, "--", train_gpt.__file__, *flags])
    except SignalException as received:
        return 128 + received.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            raise Refusal(f"rank {rank} was ended by {failure.signal_name()}; start again with --resume true") from None
        return max(1, failure.exitcode)
    return 0


def main() -> None:
    with exit_on_refusal():
        settings = read_settings(train_gpt.Settings)
        rank_count = max(1, torch.cuda.device_count())
        machine.check(settings, rank_count)  # these three refuse before a long download, not after it
        settings.microbatch_rows(rank_count)
        progress.starting_point(settings)
        fineweb.fetch_needed(settings.train_files, settings.val_files, settings.steps, settings.batch_tokens)
        sys.exit(torchrun(rank_count, sys.argv[1:]))


if __name__ == "__main__":
    main()
