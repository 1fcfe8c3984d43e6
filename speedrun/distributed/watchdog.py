"""Name the rank that keeps the others waiting.

A rank that waits in a collective cannot tell for whom, so a thread in each rank posts a heartbeat to the store, with
the number of collectives that its rank has started. A stopped process has no heartbeat, and a stuck one falls behind.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from speedrun.distributed.rendezvous import named

LEFT = b"left"


@contextmanager
def watching(
    store: dist.Store,
    rank: int,
    count: int,
    timeout: float,
    collectives_started: Callable[[], int],
    fail: Callable[[str], None],
) -> Iterator[None]:
    """While the block runs, another thread calls `fail` with a line that names the ranks that are `timeout` late."""
    if count == 1:
        yield
        return
    done = threading.Event()
    # A connection serves one request at a time, and the main thread's may be waiting for a key.
    own_connection = store.clone()  # type: ignore[attr-defined]
    arguments = own_connection, rank, count, timeout, collectives_started, fail, done
    thread = threading.Thread(target=_watch, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeout=10)


def _watch(
    store: dist.Store,
    rank: int,
    count: int,
    timeout: float,
    collectives_started: Callable[[], int],
    fail: Callable[[str], None],
    done: threading.Event,
) -> None:
    # Time is counted in this thread's own beats, so that a job that is suspended as a whole accuses nobody.
    period, host = min(1.0, timeout / 4), socket.gethostname()
    keys = [f"heartbeat/{other}" for other in range(count)]
    last_post: dict[int, tuple[bytes, int]] = {}  # each with the beat at which it was first seen
    behind_since: dict[int, tuple[int, int]] = {}
    beat = 0
    with suppress(dist.DistError):  # the store went with its node, which the main thread finds out for itself
        for key in keys:
            store.compare_set(key, "", "0 0 ?")  # only if it is absent, as reading an absent key waits
        while not done.is_set():
            beat += 1
            store.set(keys[rank], f"{beat} {collectives_started()} {host}")
            posts = {other: post for other, post in enumerate(store.multi_get(keys)) if post != LEFT}
            started = {other: int(post.split()[1]) for other, post in posts.items()}
            furthest = max(started.values())
            for other, post in posts.items():
                if last_post.get(other, (None,))[0] != post:
                    last_post[other] = post, beat
                if started[other] == furthest or behind_since.get(other, (None,))[0] != started[other]:
                    behind_since[other] = started[other], beat
            overdue = beat - timeout / period
            silent = [other for other in posts if last_post[other][1] < overdue]
            if late := silent or [other for other in posts if behind_since[other][1] < overdue]:
                hosts = ", ".join(dict.fromkeys(posts[other].split(maxsplit=2)[-1].decode() for other in late))
                fail(
                    f"{named(late)} on {hosts} kept the others waiting for {timeout:g} s; "
                    "start again with --resume true, and raise rank_timeout if that was only slowness"
                )
                return
            done.wait(period)
        store.set(keys[rank], LEFT.decode())
