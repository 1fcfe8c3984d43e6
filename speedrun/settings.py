"""The settings that the trainer's machinery reads. `train_gpt.Settings` declares and documents them, among its own."""

from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True, match_args=False)
class RunSettings(Protocol):
    train_files: str
    val_files: str
    repeat_data: bool
    vocab_size: int
    num_layers: int
    model_dim: int
    seq_len: int
    batch_tokens: int
    microbatch_seqs: int
    steps: int
    seed: int
    val_tokens: int
    ffn_cache: Literal["dense", "bitsparse", "checkpoint"]
    arena_density: float
    sign_packing: bool
    lean: bool
    attention_cache: Literal["keep", "recompute"]
    fp8: bool
    compile: bool
    replay: bool
    verify: bool
    memory_cap_gb: float
    init_from: str
    out_dir: str
    keep_checkpoints: int
    resume: bool

    def microbatch_rows(self, world_size: int) -> int: ...

    def saves_at(self, step: int) -> bool: ...
