"""The same as python -m speedrun.data.fineweb."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from speedrun.data.fineweb import main

if __name__ == "__main__":
    main()
