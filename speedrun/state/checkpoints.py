"""Checkpoints: one file each, written atomically, the same for any number of ranks. See docs/checkpoints.md."""

import os
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from speedrun import ranks, snapshot
from speedrun.errors import Refusal
from speedrun.paths import user_path

FORMAT = 2
READABLE_FORMATS = (1, 2)
SIZES = ("vocab_size", "num_layers", "model_dim")
Checkpoint = dict[str, Any]


class Damaged(Refusal):
    """A file that fails its checksums, or that torch.load cannot read."""


def listed(folder: Path) -> dict[int, Path]:
    """A folder's checkpoints by step, oldest first."""
    matches = ((re.fullmatch(r"checkpoint_(\d+)\.pt", path.name), path) for path in folder.glob("checkpoint_*.pt"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a kill, a power cut or a full disk leaves the old one or the new one, never a part."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> Path:
    """Write a checkpoint, and only then remove all but the newest `keep`."""
    step = checkpoint["step"]
    path = folder / f"checkpoint_{step:06d}.pt"
    for leftover in folder.glob("checkpoint_*.pt.partial"):
        leftover.unlink()
    try:
        with replacing(path) as file:
            torch.save({"format": FORMAT, **checkpoint}, file)
    except (OSError, RuntimeError) as error:  # torch.save raises its own error while handling the file's
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise Refusal(
            f"cannot write {path}: {cause}; earlier checkpoints are intact, so make room and pass --resume true"
        ) from None
    for old in [file for at, file in listed(folder).items() if at <= step][:-keep]:
        old.unlink()
    return path


def _passes_checksums(path: Path) -> bool:
    """torch.save writes a zip archive with a CRC-32 for each member, which torch.load does not look at."""
    with zipfile.ZipFile(path) as archive:
        has_none = not any(member.CRC for member in archive.infolist())  # see torch.serialization.set_crc32_options
        return has_none or archive.testzip() is None


def load(path: Path) -> dict[str, Any]:
    """A checkpoint or a state dict, checked and mapped on the CPU."""
    if not path.is_file():
        raise Refusal(f"{path} does not exist; give a checkpoint, a state dict or a run's folder")
    try:
        content = _passes_checksums(path) and torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise
    except Exception:  # damage can make an archive or a pickle raise anything
        content = None
    if not isinstance(content, dict):
        siblings = listed(path.parent).values()
        cure = f"give {path.parent} for its newest whole one" if path in siblings and len(siblings) > 1 else None
        raise Damaged(f"{path} is damaged, or is not a checkpoint or a state dict; {cure or 'use another file'}")
    if content.get("format", FORMAT) not in READABLE_FORMATS:
        raise Refusal(
            f"{path} has format {content['format']}, and this version reads up to {FORMAT}; update the trainer"
        )
    return content


def newest(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest complete checkpoint, if the folder has any, and the damaged ones that were passed over."""
    damaged: list[Path] = []
    for path in reversed(listed(folder).values()):
        try:
            return load(path), damaged
        except Damaged:
            damaged.append(path)
    if damaged:
        names = ", ".join(path.name for path in damaged)
        raise Refusal(f"every checkpoint in {folder} is damaged ({names}); restore one, or use another folder")
    return None, []


def read_weights(source: str | Path, script: str | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights in a state dict, a checkpoint or a run's newest checkpoint, and their settings if it has them.

    Given the script that will run them, it warns if they were trained by other code.
    """
    path = user_path(source)
    content, damaged = newest(path) if path.is_dir() else (load(path), [])
    if content is None:
        raise Refusal(f"{path} holds no checkpoint; give the out_dir of a run that has saved one")
    for file in damaged if ranks.rank() == 0 else []:
        print(f"warning: {file} is damaged, so the weights are those of step {content['step']}", file=sys.stderr)
    if script and "source" in content:
        if files := snapshot.differences(content["source"], snapshot.digests(snapshot.read(script))):
            print(
                f"warning: {path} was trained by other code, which its log.txt holds: {files} changed", file=sys.stderr
            )
    if {"format", "settings", "model"} <= content.keys():  # the trainer's own, whatever an edit has called its parts
        return content["model"], content["settings"]
    weights = content["model"] if isinstance(content.get("model"), dict) else content
    # torch.compile and DistributedDataParallel add these to the names of what they wrap.
    weights = {re.sub(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.", "", str(k)): v for k, v in weights.items()}
    return weights, content.get("settings", {})


def require_embedding(weights: dict[str, Tensor], source: str | Path) -> None:
    if "embed.weight" not in weights:
        raise Refusal(f"{source} holds no embed.weight, so it is not this trainer's model; use another file")


def guess_sizes(weights: dict[str, Tensor]) -> dict[str, int]:
    """The settings with which the unedited recipe makes such a state dict. Only for weights that come without any."""
    if "embed.weight" not in weights:
        return {}
    vocab_size, model_dim = weights["embed.weight"].shape
    layers = {name.split(".")[1] for name in weights if name.startswith("blocks.")}
    return {"vocab_size": vocab_size, "num_layers": len(layers), "model_dim": model_dim}


def require_same(saved: dict[str, Any], settings: object, source: str | Path) -> None:
    for name, value in saved.items():
        if value != (now := getattr(settings, name)):
            raise Refusal(f"{name} is {now}, but {source} was trained with {value}; pass --{name} {value}")


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: str | Path) -> None:
    """Modded-NanoGPT saves the rotary frequencies, which this model works out, unless an edit has made it save them."""
    wanted = model.state_dict().keys()
    weights = {name: value for name, value in weights.items() if name in wanted or not name.endswith("angular_freq")}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise Refusal(f"{source} does not fit the model: {error}; use weights from this trainer") from None


def initialize(model: nn.Module, source: str | Path, settings: object) -> None:
    """Gives a new model of these settings the weights in a state dict, a checkpoint or a run's folder."""
    weights, trained_with = read_weights(source)
    if "embed.weight" in model.state_dict():
        require_embedding(weights, source)
    if trained_with:
        require_same({name: trained_with[name] for name in SIZES if name in trained_with}, settings, source)
    else:  # a size is guessed only where the same guess is right about this model
        guessed, of_model = guess_sizes(weights), guess_sizes(model.state_dict())
        trusted = [name for name in guessed if of_model.get(name) == getattr(settings, name)]
        require_same({name: guessed[name] for name in trusted}, settings, source)
    load_weights(model, weights, source)
