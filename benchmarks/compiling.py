"""Compile in parallel, measure in one process.

Worker processes fill the on-disk caches of the compiler and of Triton, and the measuring process loads from them.
Workers stop short of running what the compiler made. That keeps their GPU memory small, and leaves the tuning of
launch settings, which happens in a kernel's first run, to the measuring process.
"""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar
from unittest import mock

import torch
import triton

from speedrun.config import setting
from speedrun.errors import Refusal

Name = TypeVar("Name")


@dataclass(frozen=True)
class Settings:
    compile: bool = setting(True, "torch.compile the arms that are compiled in training")
    compile_only: bool = setting(False, "fill the compiler's cache, with little GPU memory, and measure nothing")
    workers: int = setting(8, "processes that compile ahead; 0 for none", least=0)


@contextmanager
def configured() -> Iterator[None]:
    """Many arms share one function, so lift the limit on its versions. Backward is compiled along with forward."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    # Cache keys hold a pickled memory format, which names the first module in sys.modules that imported torch. In a
    # worker that is the script, under this alias, and no other process would find what the worker compiled.
    sys.modules["__mp_main__"] = sys.modules.pop("__mp_main__")
    with (
        dynamo.patch(recompile_limit=256),
        autograd.patch(force_non_lazy_backward_lowering=True, autograd_cache_allow_custom_autograd_functions=True),
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=triton.knobs.cache.dir),  # or the compiler moves it midway
    ):
        yield


def static(function: Callable[..., Any]) -> Callable[..., Any]:
    """With fullgraph, whatever would fall back to eager is an error."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def dynamic(function: Callable[..., Any], dim: int = 0, tensors: int = 1) -> Callable[..., Any]:
    """Compiled once for every size of `dim` in its first `tensors` arguments, and tuned for the size it first meets."""
    # Otherwise small sizes get a second compilation, without one fusion.
    options: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*arguments: Any) -> Any:
        for tensor in arguments[:tensors]:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*arguments)

    return call


def make_room_to_tune(device: torch.device) -> None:
    """Tuning copies tensors to the CPU and back rather than pass the peak so far. That is slow, so raise the peak."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.empty(torch.cuda.mem_get_info(device)[0] * 3 // 4, dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()


@contextmanager
def tuning_in_place() -> Iterator[None]:
    """For a pass with no room to spare. Tuning copies no tensor that a kernel overwrites, so the results are wrong."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with (
        mock.patch.object(CachingAutotuner, "copy_args_to_cpu_if_needed", lambda *_, **__: {}),
        mock.patch.object(CachingAutotuner, "maybe_clone_args", lambda _, __, *args, **kwargs: (args, kwargs)),
    ):
        yield


def forgetting_tuning() -> Any:
    """What is tuned in this context, perhaps on a busy GPU, does not reach a process that times the same kernels."""
    from torch._inductor import config

    return config.patch(autotune_local_cache=False)


class _Compiled(Exception):
    pass


def without_running(run: Callable[[], object]) -> None:
    """Call `run` until it is about to run compiled code."""
    from torch._inductor.output_code import CompiledFxGraph

    def stop(*_: object) -> NoReturn:
        raise _Compiled

    with mock.patch.object(CompiledFxGraph, "__call__", stop), suppress(_Compiled):
        run()


@contextmanager
def started(jobs: Mapping[Name, Callable[[], Any]], workers: int) -> Iterator[dict[Name, Future]]:
    """Run picklable jobs in the background. With no workers, none is run."""
    if not jobs or not workers:
        yield {}
        return
    pool = ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"))
    threads = max(1, min(4, 2 * (os.cpu_count() or 1) // min(workers, len(jobs))))
    try:
        yield {name: pool.submit(work, job, threads) for name, job in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def results(futures: Mapping[Name, Future]) -> dict[Name, Any]:
    """Wait for the jobs. One that failed is left out: the measuring process does its work, or meets its error."""
    done = {}
    for name, future in futures.items():
        if error := future.exception():
            print(f"warning: the worker for {name} failed: {error!r}", file=sys.stderr, flush=True)
        else:
            done[name] = future.result()
            print(f"compiled {name}", flush=True)
    return done


def ahead(jobs: Mapping[str, Callable[[], object]], settings: Settings) -> None:
    """Run the jobs to their end."""
    with started(jobs, max(settings.workers, settings.compile_only)) as futures:
        failed = futures.keys() - results(futures)
    if failed and settings.compile_only:
        raise Refusal(f"could not compile {', '.join(sorted(failed))}; the warnings above say why")


def work(job: Callable[[], Any], threads: int) -> Any:
    from torch._inductor import async_compile, config

    config.compile_threads = threads
    try:
        with configured():
            return job()
    finally:
        async_compile.shutdown_compile_workers()
        gc.collect()
        torch.cuda.empty_cache()
