"""Failures that are the user's to fix: one line with the cause and the cure, and no traceback."""

import errno
import math
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NCCL_OUT_OF_MEMORY = ("Failed to CUDA calloc", "Failed to CUDA malloc", "out of memory")

# By words of NCCL's own messages. The first that fits counts.
_NCCL_CURES = {
    ("/dev/shm", "shared memory"): "enlarge /dev/shm, as docker's --shm-size=1g does, or set NCCL_SHM_DISABLE=1",
    NCCL_OUT_OF_MEMORY: "it is out of GPU memory, so end other programs on the card, or set a lower memory_cap_gb",
    ("Duplicate GPU",): "give each rank its own GPU, with --nproc_per_node and CUDA_VISIBLE_DEVICES",
    ("Call to ibv_",): "let InfiniBand lock memory with ulimit -l unlimited, or set NCCL_IB_DISABLE=1",
    ("no socket interface", "socketStartConnect", "socketPollConnect"): (
        "if all ranks are alive, set NCCL_SOCKET_IFNAME to a network interface that all nodes share"
    ),
    ("remote process exited", "Connection closed", "Connection reset"): (
        "another rank was lost, so start again with --resume true"
    ),
}


class Refusal(Exception):
    """Its message names what is wrong and what to do about it."""


class Diverged(Refusal):
    """A loss or a weight is not finite. All ranks find that together, so they can go on to another run."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"{what} is {value} at step {step}, so the run stops and its checkpoints stay as they are; "
            "check the data and init_from, then pass --resume true"
        )


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """For a run's files. The error of a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        cure = "make room on that disk and pass --resume true, or " if error.errno in NO_ROOM else ""
        raise Refusal(f"cannot write {path}: {error.strerror}; {cure}pass another --out_dir") from None


def is_from_nccl(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "nccl error" in str(error).lower()


def explain(error: Exception) -> str | None:
    """The line for a failure that is the user's to fix, or None for a bug."""
    if isinstance(error, Refusal):
        return one_line(error)
    if is_from_nccl(error):
        cures = (cure for signs, cure in _NCCL_CURES.items() if any(sign in str(error) for sign in signs))
        return f"NCCL failed ({one_line(error)}); {next(cures, 'set NCCL_DEBUG=INFO to have it say why')}"
    # The compilers wrap what they meet while filling their caches, and keep only its text.
    for reason in map(os.strerror, NO_ROOM):
        if reason in str(error):
            return (
                f"cannot write to {getattr(error, 'filename', None) or _fullest_folder()}: {reason}; make room on that "
                "disk, or if compiled code fills it, point TMPDIR and TRITON_CACHE_DIR at another"
            )
    if "No working C++ compiler" in str(error):  # which a CPU needs with lean only once the model is edited
        return "no C++ compiler is there for the edited code; install g++, or pass --compile false"
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return f"this locale's encoding, {error.encoding}, cannot spell {error.object[:200]!a}; set PYTHONUTF8=1"
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "out of main memory; lower microbatch_seqs, or use a smaller model"
    return one_line(error) if isinstance(error, OSError) else None


def _fullest_folder() -> str:
    """Of those that libraries write to."""
    folders = [os.getenv(name, "") for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
    folders += [os.getenv("TMPDIR", "/tmp"), os.path.expanduser("~"), os.getcwd()]
    return min(filter(os.path.isdir, folders), key=lambda folder: shutil.disk_usage(folder).free)


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    """Wrap a command's work in this. An exception that `explain` has no line for keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if problem := explain(error):
            sys.exit(f"error: {problem}")
        raise
