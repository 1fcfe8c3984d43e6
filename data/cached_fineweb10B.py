"""Download FineWeb, already tokenized: the validation shard and the first N training shards, 200 MB each.

python data/cached_fineweb10B.py 18
"""

import argparse
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from speedrun.data import fineweb
from speedrun.errors import exit_on_refusal
from speedrun.paths import user_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", nargs="?", type=int, default=18, help="0 to 103 (default: 18, enough for the recipe)")
    parser.add_argument("--out_dir", type=user_path, default=fineweb.FOLDER, help="default: %(default)s")
    arguments = parser.parse_args()
    with exit_on_refusal():
        fineweb.fetch(arguments.shards, arguments.out_dir)
    print(f"{arguments.out_dir} holds the validation shard and the first {arguments.shards} training shard(s)")


if __name__ == "__main__":
    main()
