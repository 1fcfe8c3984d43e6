"""From shards to the rows that each rank trains and validates on."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speedrun import ranks
from speedrun.data import fineweb
from speedrun.errors import Refusal
from speedrun.shards import Shard, find_shards


class Batch(NamedTuple):
    """Where a step's tokens start."""

    shard: Shard
    offset: int

    def position_after(self, batch_tokens: int) -> dict[str, str | int]:
        """What a checkpoint stores. The folder's name only tells equal shards apart, so the data may move."""
        return {
            "shard": self.shard.path.name,
            "shard_tokens": self.shard.tokens,
            "shard_fingerprint": self.shard.fingerprint,
            "shard_folder": _folder_of(self.shard),
            "offset": self.offset + batch_tokens,
        }


Stretch = tuple[Shard, range]  # the offsets of consecutive batches


@dataclass(frozen=True)
class Plan:
    """The batches of a run's remaining steps, made as they are asked for: `first`, and then `again` over and over."""

    steps: int
    first: list[Stretch]
    again: list[Stretch]

    def __iter__(self) -> Iterator[Batch]:
        stretches = chain(self.first, cycle(self.again))
        batches = (Batch(shard, offset) for shard, offsets in stretches for offset in offsets)
        return (batch for _, batch in zip(range(self.steps), batches, strict=False))

    def shards(self) -> list[Shard]:
        used, missing = [], self.steps
        for shard, offsets in self.first + self.again:
            if missing > 0:
                used.append(shard)
            missing -= len(offsets)
        return list(dict.fromkeys(used))


def plan_batches(
    train_files: str,
    batch_tokens: int,
    steps: int,
    repeat: bool = False,
    done: int = 0,
    position: dict | None = None,
) -> Plan:
    """The batches of the steps after `done`, from a checkpoint's position on. Refuses if they are too few."""
    shards = find_shards(train_files)

    def stretches(some: list[Shard], start: int = 0) -> list[Stretch]:
        # The recipe drops the rest of a shard once position + batch + 1 reaches its length.
        found = ((shard, range(start, shard.tokens - batch_tokens - 1, batch_tokens)) for shard in some)
        return [(shard, offsets) for shard, offsets in found if offsets]

    first = stretches(shards)
    if position and shards:
        index = _index_of(position, shards, train_files)
        first = stretches([shards[index]], position["offset"]) + stretches(shards[index + 1 :])
    plan = Plan(steps - done, first, stretches(shards) if repeat else [])
    enough_for = done + sum(len(offsets) for _, offsets in first)
    if plan.again or enough_for >= steps:
        return plan

    needed = fineweb.shards_for(steps, batch_tokens)
    cause = f"train_files {train_files} matches no file"
    cure = "point it at shards; python -m speedrun.data.tokenize_text makes them from your text"
    if shards:
        cause = f"train_files {train_files} holds {enough_for} steps of {batch_tokens} tokens, too little for {steps}"
        cure = f"pass --steps {enough_for}, or --repeat_data true" if enough_for else "lower batch_tokens or add text"
    if fineweb.is_fineweb(train_files) and len(shards) < needed <= fineweb.TRAIN_SHARDS:
        cure = f"run: {fineweb.fetch_command(train_files, needed)}"
    raise Refusal(f"{cause}; {cure}")


def _index_of(position: dict, shards: list[Shard], train_files: str) -> int:
    """Of the shard that a checkpoint stopped in. Those of format 1 know only its name and length."""
    name, tokens = position["shard"], position["shard_tokens"]
    stopped = f"the checkpoint stopped in {name} of {tokens:,} tokens"
    start_anew = "or start a new run from these weights with --init_from"
    namesakes = [index for index, shard in enumerate(shards) if (shard.path.name, shard.tokens) == (name, tokens)]
    if not namesakes:
        raise Refusal(f"{stopped}, which is not among train_files {train_files}; restore that shard, {start_anew}")
    found = namesakes
    if "shard_fingerprint" in position:
        found = [index for index in namesakes if shards[index].fingerprint == position["shard_fingerprint"]]
    if not found:
        raise Refusal(
            f"{stopped}, but {shards[namesakes[0]].path} holds other tokens; restore that shard, {start_anew}"
        )
    if len(found) > 1:  # copies of one data set, perhaps to train on it twice
        in_folder = [index for index in found if _folder_of(shards[index]) == position.get("shard_folder")]
        found = in_folder or found
    if len(found) > 1:
        raise Refusal(
            f"{stopped}, which may be {shards[found[0]].path} or {shards[found[1]].path}; "
            f"give train_files that match only the right one until the run has saved again, {start_anew}"
        )
    return found[0]


def _folder_of(shard: Shard) -> str:
    return shard.path.absolute().parent.name


def check_ids(plan: Plan, vocab_size: int) -> None:
    """Read through the shards that the run will use. The ranks of a node share the work."""
    for shard in plan.shards()[ranks.local_rank() :: ranks.local_count()]:
        shard.check_ids(vocab_size)


def as_rows(tokens: np.ndarray, seq_len: int) -> Tensor:
    """[2, rows, seq_len] int64: the inputs, and the targets, which are the same tokens one place on."""
    return torch.from_numpy(np.stack([tokens[:-1], tokens[1:]], dtype=np.int64)).view(2, -1, seq_len)


def load_batches(plan: Iterable[Batch], batch_tokens: int, seq_len: int, device: torch.device) -> Iterator[Tensor]:
    """This rank's contiguous share of each batch. A thread reads the next one while the current one trains."""
    share, rank = batch_tokens // ranks.count(), ranks.rank()

    def read(batch: Batch) -> Tensor:
        rows = as_rows(batch.shard.read(batch.offset + rank * share, share + 1), seq_len)
        if device.type != "cuda":
            return rows
        with torch.cuda.device(device):  # a new thread would otherwise open a context on GPU 0
            return rows.pin_memory()

    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(read, batch) for batch in plan)
        following = next(reads, None)
        while following:
            current, following = following, next(reads, None)
            yield current.result().to(device, non_blocking=True)


def validation_rows(val_files: str, val_tokens: int, seq_len: int, vocab_size: int) -> Tensor:
    """The first val_tokens of the validation shards, on the CPU: the same on every rank."""
    shards = find_shards(val_files)
    if not shards:
        cure = f"run: {fineweb.fetch_command(val_files, 0)}" if fineweb.is_fineweb(val_files) else "point it at a shard"
        raise Refusal(f"val_files {val_files} matches no file; {cure}")
    total = sum(shard.tokens for shard in shards)
    if total <= val_tokens:
        most = (total - 1) // seq_len * seq_len
        cure = f"pass --val_tokens {most}" if most > 0 else "lower seq_len or add text"
        raise Refusal(f"val_files {val_files} holds {total} tokens, too few for val_tokens {val_tokens}; {cure}")
    parts, missing = [], val_tokens + 1
    for shard in shards:
        if missing:
            shard.check_ids(vocab_size)
            parts.append(shard.read(0, min(missing, shard.tokens)))
            missing -= len(parts[-1])
    return as_rows(np.concatenate(parts), seq_len)
