"""Show what BitSparse does on this machine: its kernels, whether their results are right, and one block's time.

It uses the first visible GPU, so choose another with CUDA_VISIBLE_DEVICES. The exit code is 1 if a result is wrong.
"""

import argparse
import importlib.metadata
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import Arena, __version__, ffn, needs, pack, unpack
from .kernels.choice import kernel_path
from .storage.format import BITS_DTYPE

DENSITY = 0.18  # about that of a trained GPT
FP32_ERROR, TIMES_DENSE_ERROR = 1e-5, 1.5
ROUNDS = 9


class Block(NamedTuple):
    rows: int
    width: int
    hidden: int
    dtype: torch.dtype
    activation: Literal["relu", "relu2"] = "relu2"

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width:,} x {self.hidden:,}, {_name(self.dtype)}, {self.activation}"

    def draw(self, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """x, w_up, w_down, b_up and b_down, then the incoming gradient."""
        normal = partial(torch.randn, device=device)
        x, dy = normal(self.rows, self.width), normal(self.rows, self.width)
        w_up = normal(self.hidden, self.width) * self.width**-0.5
        w_down = normal(self.width, self.hidden) * self.hidden**-0.5
        b_up = 0.1 * normal(self.hidden) + statistics.NormalDist().inv_cdf(DENSITY)
        if self.activation == "relu":  # its gradient jumps at 0, so no sum may depend on the order of its terms
            x, w_up, b_up = (x * 4).round() / 4, (w_up * 64).round() / 64, (b_up * 256).round() / 256
        inputs = x, w_up, w_down, b_up, normal(self.width)
        return [t.to(self.dtype).requires_grad_() for t in inputs], dy.to(self.dtype)

    def dense(self, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor, b_down: Tensor) -> Tensor:
        r = F.linear(x, w_up, b_up).relu()
        return F.linear(r.square() if self.activation == "relu2" else r, w_down, b_down)

    def roomy_arena(self, device: torch.device) -> Arena:
        return Arena(self.rows * self.hidden * self.dtype.itemsize // 2, device)


# Between them, these take every path that a card has, and each ends in a part of a tile.
SMALL = Block(200, 96, 192, torch.float16, "relu"), Block(200, 96, 100, torch.float32)
CHECKED = {"cuda": (Block(4100, 768, 3072, torch.bfloat16), *SMALL), "cpu": SMALL}
TIMED = {"cuda": Block(65536, 768, 3072, torch.bfloat16), "cpu": Block(512, 128, 512, torch.float32)}


def check_packing(dtype: torch.dtype, device: torch.device) -> Iterator[str]:
    """What is wrong with packing any bit patterns, beside the plain PyTorch that a CPU runs."""
    shape, limits = (130, 190), torch.iinfo(BITS_DTYPE[dtype])
    bits = torch.randint(limits.min, limits.max, shape, dtype=BITS_DTYPE[dtype]) * (torch.rand(shape) < DENSITY)
    packed, wanted = pack(bits.view(dtype).to(device)), pack(bits.view(dtype))
    if packed.nbytes != wanted.nbytes or not torch.equal(packed.mask.cpu(), wanted.mask):
        yield "the mask or the size is not the reference's"
    if not torch.equal(unpack(packed).view(bits.dtype).cpu(), bits):
        yield "other bits came back"


def check_block(block: Block, device: torch.device) -> Iterator[str]:
    """What is wrong with the output and the gradients, beside dense PyTorch in fp32."""
    inputs, dy = block.draw(device)
    exact = _results(block.dense, [t.detach().float().requires_grad_() for t in inputs], dy.float())
    limits = [
        FP32_ERROR if block.dtype == torch.float32 else TIMES_DENSE_ERROR * _error(dense, truth)
        for dense, truth in zip(_results(block.dense, inputs, dy), exact, strict=True)
    ]
    names = ["the output", *(f"the gradient of {name}" for name in ("x", "w_up", "w_down", "b_up", "b_down"))]
    arena = block.roomy_arena(device)
    for case, sign_packing in ("with room", False), ("with misses", False), ("with misses and sign packing", True):
        ours = _results(partial(ffn, activation=block.activation, arena=arena, sign_packing=sign_packing), inputs, dy)
        for name, got, truth, limit in zip(names, ours, exact, limits, strict=True):
            if not (error := _error(got, truth)) <= limit:
                yield f"{case}, {name} is off by {error:.2g}, and the limit is {limit:.2g}"
        arena = Arena(arena.stats().demand_bytes // 2, device)


def time_block(block: Block, device: torch.device) -> None:
    """The arms take turns, so that a card that slows as it warms up favours none."""
    on_gpu, (inputs, dy), arena = device.type == "cuda", block.draw(device), block.roomy_arena(device)

    def checkpointed(*inputs: Tensor) -> Tensor:
        return checkpoint(block.dense, *inputs, use_reentrant=False, preserve_rng_state=False)

    def sparse(*inputs: Tensor) -> Tensor:
        arena.reset()
        return ffn(*inputs, activation=block.activation, arena=arena)  # type: ignore[arg-type, misc]

    arms: dict[str, Callable[..., Tensor]] = {"dense": block.dense, "checkpointing": checkpointed}
    if on_gpu:
        arms = {f"compiled {name}": torch.compile(run, dynamic=False) for name, run in arms.items()}
    arms["BitSparse"] = sparse
    times: dict[str, list[float]] = {name: [] for name in arms}
    passes = 10 if on_gpu else 1
    for _ in range(1 + ROUNDS):  # the first compiles
        for name, run in arms.items():
            start = time.perf_counter()
            for _ in range(passes):
                _results(run, inputs, dy)
            if on_gpu:
                torch.cuda.synchronize(device)
            times[name].append(1000 * (time.perf_counter() - start) / passes)

    print(f"\nOne block of {block}, {DENSITY:.0%} nonzero, forward and backward:")
    print(f"  {'':24}{'ms':>8}{'x dense':>9}{'MiB kept':>10}")
    medians = [statistics.median(each[1:]) for each in times.values()]
    for (name, run), ms in zip(arms.items(), medians, strict=True):
        kept = _bytes_saved(run, inputs) + (arena.stats().used_bytes if run is sparse else 0)
        print(f"  {name:24}{ms:8.2f}{ms / medians[0]:9.2f}{kept / 2**20:10.1f}")
    if not on_gpu:
        print("A CPU runs the reference, whose time says nothing about a GPU.")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    argparse.ArgumentParser("python -m bitsparse", description=__doc__, formatter_class=formatter).parse_args()
    triton = next((found.version for found in importlib.metadata.distributions(name="triton")), "absent")
    print(f"BitSparse {__version__}, Python {platform.python_version()}, torch {torch.__version__}, ", end="")
    print(f"CUDA {torch.version.cuda}, Triton {triton}", flush=True)
    device = _usable_device()
    torch.manual_seed(0)

    print("\nResults against the reference:", flush=True)
    checks = {
        f"pack and unpack, {_name(dtype)}": check_packing(dtype, device) for dtype in (torch.bfloat16, torch.float32)
    }
    for block in CHECKED[device.type]:
        path = kernel_path(block.rows, block.width, block.hidden, block.dtype, device)
        checks[f"ffn of {block}, on {path}"] = check_block(block, device)
    wrong = 0
    for name, check in checks.items():
        faults = list(check)
        wrong += bool(faults)
        print(f"  {'WRONG' if faults else 'right'}  {name}", *faults, sep=f"\n{'':11}", flush=True)
    if wrong:
        sys.exit(f"error: {wrong} of {len(checks)} checks are wrong; do not train with these kernels, and report this")
    time_block(TIMED[device.type], device)


def _usable_device() -> torch.device:
    if not torch.cuda.is_available():
        if problem := needs.unusable_gpus():
            sys.exit(f"error: {problem}")
        print(f"CPU ({platform.machine()})")
        return torch.device("cpu")
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB)", flush=True)
    if problem := needs.old_card(0) or needs.card_unknown_to_torch(0) or needs.no_triton():
        sys.exit(f"error: {problem}")
    return torch.device("cuda", 0)


def _results(run: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    y = run(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def _error(got: Tensor, truth: Tensor) -> float:
    return ((got.double() - truth.double()).norm() / truth.double().norm()).item()


def _bytes_saved(run: Callable[..., Tensor], inputs: list[Tensor]) -> int:
    """What a forward pass saves for backward, beyond its inputs."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):  # no backward follows
        run(*inputs)
    storages = {t.untyped_storage() for t in saved} - {t.untyped_storage() for t in inputs}
    saved.clear()  # they hold their graph, which holds this list
    return sum(storage.nbytes() for storage in storages)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


if __name__ == "__main__":
    main()
