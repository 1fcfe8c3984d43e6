"""The loss, perplexity and bits per byte of a trained model, on shards or on text.

python evaluate.py runs/short
python evaluate.py runs/short 'data/mine/val_*.bin' book.txt articles.jsonl.zst
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

from sample import load_model
from speedrun import shards, validation
from speedrun.compare import aligned
from speedrun.data import batches, documents, tokenizer
from speedrun.data.sources import STDIN, find_files
from speedrun.data.tokenizer import Vocabulary
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.paths import user_path
from train_gpt import GPT

PASS_TOKENS, LOGIT_TOKENS = 8192, 1024  # at a time, so that memory does not depend on the input


@dataclass(frozen=True)
class Score:
    name: str
    tokens: int  # that were predicted
    nats: float  # their summed loss
    text_bytes: int | None  # what they spell, if the vocabulary is known

    def figures(self) -> dict[str, Any]:
        loss = self.nats / self.tokens
        row = {"data": self.name, "tokens": self.tokens, "bytes": self.text_bytes, "loss": loss}
        bits_per_byte = self.nats / math.log(2) / self.text_bytes if self.text_bytes else None
        return row | {"perplexity": math.exp(min(loss, 709)), "bits_per_byte": bits_per_byte}  # e**710 overflows


def passes(blocks: Iterable[np.ndarray], seq_len: int, most: int) -> Iterator[torch.Tensor]:
    """Inputs and targets in rows, cut as the trainer cuts them. What is left at the end makes a shorter row."""
    size, waiting = max(1, PASS_TOKENS // seq_len) * seq_len, np.empty(0, shards.TOKEN)
    for block in blocks:
        waiting = np.concatenate([waiting, block])[: most + 1]
        while len(waiting) > size:
            yield batches.as_rows(waiting[: size + 1], seq_len)
            waiting, most = waiting[size:], most - size
        if len(waiting) > most:
            break
    whole = max(0, len(waiting) - 1) // seq_len * seq_len
    for tokens in (waiting[: whole + 1], waiting[whole:]):
        if len(tokens) > 1:
            yield batches.as_rows(tokens, min(seq_len, len(tokens) - 1))


def score(model: GPT, name: str, rows: Iterable[torch.Tensor], vocabulary: Vocabulary | None) -> Score:
    """From the model's logits, so that nothing else in an edited training loss is counted."""
    device = next(model.parameters()).device
    nats = 0.0
    counts = np.zeros(2**16, np.int64)
    with validation.inference(model), tqdm(desc=name, unit=" tokens", unit_scale=True, delay=2, leave=False) as bar:
        for inputs, targets in rows:
            stream, targets = model.trunk(inputs.to(device)).flatten(0, 1), targets.flatten()
            chunks = zip(stream.split(LOGIT_TOKENS), targets.to(device).split(LOGIT_TOKENS), strict=True)
            losses = [F.cross_entropy(model.logits(x).float(), wanted, reduction="none") for x, wanted in chunks]
            nats += torch.cat(losses).sum(dtype=torch.float64).item()
            if not math.isfinite(nats):
                raise Refusal(f"the loss on {name} is not finite; use an earlier checkpoint")
            counts += np.bincount(targets.numpy(), minlength=len(counts))
            bar.update(len(targets))
    if not counts.any():
        raise Refusal(f"{name} holds nothing to predict; give some text, or a shard of two tokens or more")
    return Score(name, int(counts.sum()), nats, vocabulary.count_bytes(counts) if vocabulary else None)


def shards_at(name: str) -> list[shards.Shard] | None:
    """None if it is text. A shard is known by its start, or else by .bin, so that a damaged one is named as such."""
    path = user_path(name)
    if path.is_dir():
        if any(path.glob("val_*.bin")) or any(path.glob("*_val_*.bin")):
            raise Refusal(f"{path} holds shards; name those to read, as in '{path / '*val_*.bin'}'")
        return None
    if path == STDIN or (os.path.exists(path) and path.suffix != ".bin" and not shards.is_shard(path)):
        return None
    if found := shards.find_shards(name):
        return found
    raise Refusal(f"{name} matches no file; give shards, text files or folders of text")


def evaluate(options: argparse.Namespace) -> Iterator[Score]:
    """A score for each item of data, and one for all if there are several."""
    for flag in ("tokens", "seq_len"):
        if (value := getattr(options, flag)) is not None and value < 1:
            raise Refusal(f"--{flag} is {value}; it must be at least 1")
    model, settings = load_model(options.checkpoint)
    most = options.tokens or (sys.maxsize - 1 if options.data else settings.val_tokens)
    found = {name: shards_at(name) for name in options.data or [settings.val_files]}
    files: dict[str, list[Path]] = {}
    for name, matched in found.items():
        for shard in matched or ():
            shard.check_ids(settings.vocab_size)
        if not matched:
            files[name] = find_files([user_path(name)], options.suffixes).files
    texts = [file for listed in files.values() for file in listed]
    documents.require_flags_to_apply(texts, options.text_key, options.format, options.split_at)
    vocabulary = None
    try:
        vocabulary = tokenizer.vocabulary_for(settings.vocab_size)
    except Refusal as error:
        if files:
            raise
        print(f"warning: no bits per byte, as {error}", file=sys.stderr)

    scores = []
    for name, matched in found.items():
        blocks = (block for shard in matched or () for block in shard.blocks())
        if vocabulary and not matched:
            pieces = documents.read_pieces(
                files[name], options.text_key, form=options.format, split_at=options.split_at
            )
            blocks = (vocabulary.tokens([piece]) for piece in pieces)
        scores.append(score(model, name, passes(blocks, options.seq_len or settings.seq_len, most), vocabulary))
        yield scores[-1]
    if len(scores) > 1:
        sizes = [each.text_bytes for each in scores]
        text_bytes = None if None in sizes else sum(filter(None, sizes))
        yield Score("all", sum(each.tokens for each in scores), sum(each.nats for each in scores), text_bytes)


def table(scores: Iterable[Score]) -> str:
    forms = {"data": "", "tokens": ",", "bytes": ",", "loss": ".5f", "perplexity": ".3f", "bits_per_byte": ".5f"}
    rows = [each.figures() for each in scores]
    cells = [["-" if row[key] is None else format(row[key], form) for key, form in forms.items()] for row in rows]
    return aligned([[key.replace("_", " ") for key in forms], *cells])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("checkpoint", help="a run's folder, a checkpoint or a state dict")
    add("data", nargs="*", help="globs of shards, text files, folders of text, or - (default: the run's validation)")
    add(
        "--tokens", type=int, help="most tokens to predict in each item of data (default: all, or the run's val_tokens)"
    )
    add("--seq_len", type=int, help="tokens in a row (default: as trained, or 1,024 for a state dict)")
    add("--json", action="store_true", help="print a line of JSON for each item, in place of the table")
    documents.add_flags(parser)
    options = parser.parse_intermixed_args(argv)
    with exit_on_refusal():
        try:
            if options.json:
                for each in evaluate(options):
                    print(json.dumps(each.figures()), flush=True)
            else:
                print(table(evaluate(options)))
        except torch.OutOfMemoryError:
            raise Refusal("out of GPU memory; lower --seq_len, or hide the GPU with CUDA_VISIBLE_DEVICES=") from None


if __name__ == "__main__":
    main()
