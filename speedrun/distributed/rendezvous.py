"""How ranks find each other: a store that lasts as long as the job, and a new part of it for each start."""

import os
import time
from collections.abc import Iterable

import torch.distributed as dist

from speedrun.errors import Refusal

REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
ALONE = {"RANK": "", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}  # as good as unset
POLL_SECONDS = 0.01
# ProcessGroupNCCL sets this key after a timeout or an error, and minutes later aborts any process that has seen it.
# It is the only key that it keeps beneath all prefixes, where it would outlive a restart.
NCCL_DUMP_KEY = "exception_dump"


def connect() -> dist.Store:
    """The store that torchrun's variables name, or a private one for a plain process."""
    given = {name: value for name in (*REQUIRED, *ALONE) if (value := os.getenv(name))}
    if all(given.get(name, default) == default for name, default in ALONE.items()):
        return dist.HashStore()
    cure = f"start the ranks with torchrun, or for one process run: unset {' '.join(n for n in ALONE if n in given)}"
    if missing := [name for name in REQUIRED if name not in given]:
        raise Refusal(f"of torchrun's variables, {', '.join(given)} set but not {', '.join(missing)}; {cure}")
    address = given.pop("MASTER_ADDR")
    for name, value in given.items():
        if not value.isdecimal():
            raise Refusal(f"{name} is '{value}', which is not a whole number; {cure}")
    rank, count, port = (int(given[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if rank >= count or port >= 2**16:
        raise Refusal(f"there is no RANK {rank} of WORLD_SIZE {count} on MASTER_PORT {port}; {cure}")
    hosts = rank == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(address, port, is_master=hosts, wait_for_workers=False, multi_tenant=True)
    except dist.DistError as error:
        raise Refusal(f"cannot meet at {address}:{port} ({error}); check MASTER_ADDR and MASTER_PORT") from None


def next_start(store: dist.Store, rank: int, count: int, timeout: float) -> int:
    """Wait for all ranks, and return a number that they share and that no earlier start of this job had.

    torchrun keeps its store when it restarts the ranks, with the addresses of the dead ones in it. Its own restart
    count will not do, since that differs between nodes. So rank 0 calls the roll. The others may first answer a call
    from before the restart, but nobody is left to close that one.
    """
    deadline = time.monotonic() + timeout

    def pause(absent: Iterable[int]) -> None:
        if time.monotonic() > deadline:
            raise Refusal(
                f"{named(absent)} did not join within {timeout:g} s; "
                "start the same command on every node, or raise rank_timeout"
            )
        time.sleep(POLL_SECONDS)

    def absent_from(start: int) -> list[int]:
        return [other for other in range(1, count) if not store.check([f"start {start}/here/{other}"])]

    if rank == 0:
        start = store.add("starts", 1)
        while absent := absent_from(start):
            pause(absent)
        store.delete_key(NCCL_DUMP_KEY)  # every rank that could set it is gone, and none of the new ones looks yet
        store.set(f"start {start}/complete", "")
        return start

    answered: dict[int, bool] = {}  # whether this process was the first of its rank to answer each call
    while True:
        if (start := store.add("starts", 0)) not in answered:
            answered[start] = start > 0 and store.add(f"start {start}/here/{rank}", 1) == 1
        if answered[start] and store.check([f"start {start}/complete"]):
            return start
        late = answered[start] and time.monotonic() > deadline
        pause((absent_from(start) if late else None) or [0])


def named(ranks: Iterable[int]) -> str:
    first, *rest = ranks
    return f"ranks {', '.join(map(str, [first, *rest]))}" if rest else f"rank {first}"
