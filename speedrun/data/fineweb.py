"""Download FineWeb, already tokenized: the validation shard and the first N training shards, 200 MB each.

python -m speedrun.data.fineweb 18
"""

import argparse
import math
import shlex
from contextlib import suppress
from pathlib import Path

from speedrun.data.hub import download_data
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.paths import user_path
from speedrun.shards import open_shard

REPOSITORY = "kjj0/fineweb10B-gpt2"
FOLDER = Path("data/fineweb10B")
TRAIN_FILES = str(FOLDER / "fineweb_train_*.bin")
VAL_FILES = str(FOLDER / "fineweb_val_*.bin")
TRAIN_SHARDS, SHARD_TOKENS = 103, 100_000_000


def is_fineweb(pattern: str) -> bool:
    return Path(pattern).name in (Path(TRAIN_FILES).name, Path(VAL_FILES).name)


def shards_for(steps: int, batch_tokens: int) -> int:
    """How many training shards a run reads. It may be more than there are."""
    return math.ceil(steps / max(1, (SHARD_TOKENS - 2) // batch_tokens))


def fetch_command(pattern: str, train_shards: int) -> str:
    folder = Path(pattern).parent
    elsewhere = "" if folder == FOLDER else f" --out_dir {shlex.quote(str(folder))}"
    return f"python -m speedrun.data.fineweb {train_shards}{elsewhere}"


def fetch(train_shards: int, folder: Path = FOLDER) -> None:
    """Get the validation shard and the first training shards, but for those that are already whole."""
    if not 0 <= train_shards <= TRAIN_SHARDS:
        raise Refusal(
            f"FineWeb has {TRAIN_SHARDS} training shards, so {train_shards} cannot be fetched; ask for 0 to 103"
        )
    names = ["fineweb_val_000000.bin"] + [f"fineweb_train_{index + 1:06d}.bin" for index in range(train_shards)]
    for number, name in enumerate(names, 1):
        path = folder / name
        with suppress(FileNotFoundError, Refusal):
            open_shard(path)
            continue
        print(f"fetching {path} ({number} of {len(names)})", flush=True)
        download_data(REPOSITORY, path)
        open_shard(path)


def fetch_needed(train_files: str, val_files: str, steps: int, batch_tokens: int) -> None:
    """Fetch what a run reads, if its globs name FineWeb. Any other data is left alone."""
    if is_fineweb(train_files):
        fetch(min(shards_for(steps, batch_tokens), TRAIN_SHARDS), user_path(train_files).parent)
    if is_fineweb(val_files):
        fetch(0, user_path(val_files).parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", nargs="?", type=int, default=18, help="0 to 103 (default: 18, enough for the recipe)")
    parser.add_argument("--out_dir", type=user_path, default=FOLDER, help="default: %(default)s")
    arguments = parser.parse_args()
    with exit_on_refusal():
        fetch(arguments.shards, arguments.out_dir)
    print(f"{arguments.out_dir} holds the validation shard and the first {arguments.shards} training shard(s)")


if __name__ == "__main__":
    main()
