"""Check that this machine can run the settings, before anything is downloaded or compiled."""

from typing import Any

import torch

from speedrun import ranks
from speedrun.errors import Refusal


def check(settings: Any) -> None:
    """Refuses train_gpt's settings if something that they need is missing."""
    if torch.cuda.is_available() and (count := ranks.local_count()) > (gpus := torch.cuda.device_count()):
        raise Refusal(f"{count} ranks were started on a node with {gpus} GPU(s); pass --nproc_per_node={gpus}")
