"""Give each arm a process of its own, so that all start up side by side and then take turns on a quiet card.

An arm's job gets a `Link`. It calls `reply` when it has started up, and again with the result of each order.
Between an answer and the next order it leaves the GPU alone.
"""

import gc
import multiprocessing
import os
import random
import statistics
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, Self
from unittest import mock

import torch

from benchmarks import compiling, plot, timer
from benchmarks.record import Record
from speedrun.config import setting
from speedrun.errors import explain
from speedrun.hardware.memory import is_out_of_memory

Order = Literal["settle", "time", "describe", "profile"]


@dataclass(frozen=True)
class Settings:
    clone: str = setting("", "folder of a clone of Modded-NanoGPT")
    arm_timeout: int = setting(600, "seconds that an arm may take to start up, or to answer", least=1)


class ArmFailed(Exception):
    pass


def free_cache() -> None:
    """The card has room for all arms only if none keeps what its start-up has used."""
    gc.collect()
    torch.cuda.empty_cache()


class Link:
    """An arm's end of its connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_started = False

    def reply(self, answer: plot.Row) -> Order:
        """Waits for the device, answers, and waits for the next order."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._connection.send(answer)
        return self._connection.recv()

    def wait_for_quiet_card(self) -> None:
        """Ends the start-up, unless it has ended. The order that this waits for is to settle."""
        if not self._has_started:
            self._has_started = True
            free_cache()
            self.reply({})

    @contextmanager
    def tuning_on_a_quiet_card(self, device: torch.device) -> Iterator[None]:
        """The start-up ends when compiled code is about to run, since its first run tunes its kernels by timing."""
        from torch._inductor.output_code import CompiledFxGraph

        def first_run(graph: CompiledFxGraph, inputs: Any) -> Any:
            patch.stop()
            self.wait_for_quiet_card()
            compiling.make_room_to_tune(device)
            return graph(inputs)

        patch: Any = mock.patch.object(CompiledFxGraph, "__call__", first_run)
        patch.start()
        try:
            yield
        finally:
            patch.stop()


Job = Callable[[Link], object]


def _run(job: Job, connection: Connection) -> None:
    try:
        compiling.work(partial(job, Link(connection)), threads=min(8, os.cpu_count() or 1))
    except EOFError:  # the command has ended
        pass
    except Exception as error:
        traceback.print_exc()
        out_of_memory = isinstance(error, RuntimeError) and is_out_of_memory(error)
        failure = torch.OutOfMemoryError if out_of_memory else ArmFailed
        connection.send(failure(explain(error) or type(error).__name__))


class Process:
    """A picklable job that runs from now until `end`."""

    def __init__(self, job: Job, timeout: int) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._connection, theirs = spawn.Pipe()
        self._timeout = timeout
        self._process = spawn.Process(target=_run, args=(job, theirs))
        self._process.start()
        theirs.close()

    def ask(self, order: Order | None = None) -> plot.Row:
        """With no order, this waits for the start-up."""
        try:
            if order is not None:
                self._connection.send(order)
            if not self._connection.poll(self._timeout):
                raise ArmFailed(f"no answer in {self._timeout} s; raise arm_timeout")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ArmFailed("its process ended without an answer") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


class Arms:
    """Processes with a row each, which has `labels`. An arm that fails is ended, and its row keeps what it has."""

    def __init__(self, record: Record, timeout: int, **labels: str) -> None:
        self._record = record
        self._timeout = timeout
        self._labels = labels
        self._processes: dict[str, Process] = {}
        self._rows: dict[str, plot.Row] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.end()

    def start(self, arm: str, job: Job) -> None:
        self._processes[arm] = Process(job, self._timeout)

    def ask_each(self, order: Order | None = None) -> None:
        """One after another, and the answers go into the rows. With no order, this waits for all start-ups."""
        for arm in list(self._processes):
            if answer := self._ask(arm, order):
                self._amend(arm, answer)
        self._record.say(f"{order or 'start-up'}: done")

    def time_in_turns(self, repeats: int, baseline: str) -> None:
        """Each round has a new order. Rows get the medians after every round, and their `ratio` at the end."""
        turns: dict[str, list[plot.Row]] = {arm: [] for arm in self._processes}
        shuffler = random.Random(0)
        for _ in range(repeats):
            for arm in shuffler.sample(list(self._processes), len(self._processes)):
                if answer := self._ask(arm, "time"):
                    turns[arm].append(answer)
            for arm in self._processes:
                times = [turn["ms"] for turn in turns[arm]]
                medians = {key: statistics.median(turn[key] for turn in turns[arm]) for key in turns[arm][0]}
                self._amend(arm, medians | timer.summary(times) | {"ms_by_turn": times})
        self.compare("ms", baseline, "ratio")

    def compare(
        self, key: str, baseline: str, name: str, relation: Callable[[Any, Any], float] = lambda a, b: a / b
    ) -> None:
        """Adds `name` to the rows that have `key`, if the baseline has it too."""
        measured = {arm: row[key] for arm, row in self._rows.items() if key in row}
        if baseline in measured:
            for arm, value in measured.items():
                self._amend(arm, {name: relation(value, measured[baseline])})

    def _ask(self, arm: str, order: Order | None) -> plot.Row:
        answer = self._record.attempt(partial(self._processes[arm].ask, order))
        if not answer.keys() & {"error", "out_of_memory"}:
            return answer
        self._processes.pop(arm).end()
        self._amend(arm, answer)
        return {}

    def _amend(self, arm: str, values: plot.Row) -> None:
        if arm in self._rows:
            self._record.amend(self._rows[arm], values)
        else:
            self._rows[arm] = self._record.add({"arm": arm, **self._labels, **values})
