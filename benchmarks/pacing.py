"""Who sets a loop's pace: how long the host waits for the GPU, and how long the GPU has nothing to do."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import DeviceType

_WAITS = (
    (torch.cuda, "synchronize"),
    (torch.cuda.Event, "synchronize"),
    (torch.cuda.Stream, "synchronize"),
    (torch.Tensor, "item"),
    (torch.Tensor, "tolist"),
    (torch.Tensor, "cpu"),
)
_MARKER = "spin_kernel"  # what torch.cuda._sleep launches


class HostClock:
    """A clock that stands still while this thread waits for the device."""

    def __init__(self) -> None:
        self._waited = 0.0
        self._thread = threading.current_thread()

    def read_ms(self) -> float:
        return 1000 * (time.perf_counter() - self._waited)

    @contextmanager
    def watching_waits(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name in _WAITS:
                stack.enter_context(mock.patch.object(owner, name, self._off_the_clock(getattr(owner, name))))
            yield

    def _off_the_clock(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = wait(*args, **kwargs)
            if threading.current_thread() is self._thread:
                self._waited += time.perf_counter() - began
            return result

        return timed


class Span(NamedTuple):
    """A kernel, a copy or a fill on the GPU."""

    start_ns: int
    end_ns: int
    name: str


def mark() -> None:
    """Puts a kernel into the queue that `busy_and_idle_ms` knows."""
    torch.cuda._sleep(1)


def spans_of(profile: torch.autograd.profiler.profile) -> list[Span]:
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.device_type() == DeviceType.CUDA]
    work = [event for event in events if not event.is_user_annotation()]
    return [Span(event.start_ns(), event.start_ns() + event.duration_ns(), event.name()) for event in work]


def busy_and_idle_ms(spans: Iterable[Span]) -> tuple[float, float]:
    """Between the two marks. The GPU is busy while any stream is."""
    spans = sorted(spans)
    first, last = (span for span in spans if _MARKER in span.name)
    busy = 0
    reached = first.end_ns
    for span in spans:
        end = min(span.end_ns, last.start_ns)
        busy += max(0, end - max(span.start_ns, reached))
        reached = max(reached, end)
    return busy / 1e6, (last.start_ns - first.end_ns - busy) / 1e6
