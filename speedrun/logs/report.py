"""What the start of a run says about the model: its size, its microbatch, and what runs each of its pieces."""

from typing import Any

import torch

from bitsparse.blocks.fp8.steps import has_kernels
from bitsparse.blocks.options import HEAD_CHUNK
from bitsparse.kernels.choice import kernel_path
from speedrun.hardware.memory import GIB


def size(model: Any, settings: Any, fitted: Any, needed_bytes: int) -> list[str]:
    count, options = sum(parameter.numel() for parameter in model.parameters()), model.runner.options
    needs = f"; a step needs about {needed_bytes / GIB:.1f} GiB on each GPU" if needed_bytes else ""
    choice = [f"microbatch: {fitted.microbatch_seqs} rows of {fitted.seq_len} tokens"]
    if fitted.attention_cache != settings.attention_cache:
        choice.append("attention's tensors are recomputed to fit")
    if fitted.replay != settings.replay:
        choice.append("passes are not replayed, because the graphs would not fit")
    if options.head_chunk < min(HEAD_CHUNK, fitted.microbatch_seqs * fitted.seq_len):
        choice.append(f"the head takes {options.head_chunk} tokens at a time")
    return [f"parameters: {count:,}{needs}", "; ".join(choice)]


def pieces(model: Any, settings: Any, mlps: int) -> list[str]:
    """Of the last pass. A warning follows if ffn_cache missed an MLP."""
    ran, device = model.runner.pieces, next(model.parameters()).device
    written = "as written, compiled" if settings.compile else "as written"
    cache = {"dense": "a dense cache", "bitsparse": "BitSparse", "checkpoint": "checkpointing"}[settings.ffn_cache]

    def runs(count: int, total: int, what: str = "lean") -> str:
        return written if not count else what if count == total else f"{what} in {count} places, otherwise {written}"

    cached = ran["MLP"] + ran["part of an MLP"]
    folded = "lean" if not ran["part of an MLP"] else "lean without the norm or the addition"
    by_piece = {
        "embedding and norm": runs(ran["embedding"], 1),
        "norm, q, k, v and rotary": runs(ran["qkv"], settings.num_layers),
        "projection and addition": runs(min(ran["projection"], settings.num_layers), settings.num_layers),
        "MLP": runs(cached, mlps, f"{folded}, with {cache}" if settings.lean else cache),
        "norm, head and loss": runs(ran["head"], 1),
        "attention, and all else": written
        + (" unless there is nothing to fuse" if settings.lean and settings.compile else ""),
    }
    sizes = settings.microbatch_seqs * settings.seq_len, settings.model_dim, 4 * settings.model_dim
    lines = [f"what runs each piece, on {kernel_path(*sizes, torch.bfloat16, device)} kernels:"]
    lines += [f"  {name + ':':26}{runner}" for name, runner in by_piece.items()]
    if settings.ffn_cache != "dense" and cached < mlps:
        lines.append(
            f"warning: ffn_cache = {settings.ffn_cache} applies to {cached} of {mlps} MLPs. The others are not a "
            "linear layer, ReLU or its square, and a linear layer, so they run as written and keep dense tensors."
        )
    return lines + (_fp8(model, mlps) if settings.fp8 else [])


def _fp8(model: Any, mlps: int) -> list[str]:
    ran, device = model.runner.pieces, next(model.parameters()).device
    left_out = sorted(model.runner.options.fp8.left_out)
    left_out += ["an MLP that runs as written"] * (ran["MLP"] + ran["part of an MLP"] < mlps)
    left_out += ["a head that runs as written"] * (not ran["head"])
    lines = ["fp8: the MLPs' and the head's matmuls run in FP8, except in validation"]
    if device.type == "cuda" and not has_kernels(device):
        lines.append("warning: FP8 has kernels only on Hopper GPUs. Here it runs as plain PyTorch, and saves no time.")
    return lines + [f"warning: fp8 does not apply to {piece}" for piece in left_out]
