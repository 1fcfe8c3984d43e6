"""Train the Modded-NanoGPT speedrun's GPT, keeping its feed-forward activations with BitSparse.

    torchrun --nproc_per_node=8 train_gpt.py
    python train_gpt.py --config configs/short.toml --ffn_cache dense --out_dir runs/short_dense

The recipe reads top to bottom: settings, model, optimizers, one step, the loop.
"""

if __name__ == "__main__":  # before the slow imports, so that an edit saved meanwhile is neither run nor logged
    from speedrun import snapshot

    snapshot.freeze(__file__)

import math
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

import bitsparse
from speedrun import compiling, optimizing, ranks
from speedrun.config import read_settings, setting
from speedrun.data import fineweb
from speedrun.distributed import gradients
from speedrun.errors import Refusal
from speedrun.hardware import machine, memory
from speedrun.logs import wandb_run
from speedrun.run import Run
from speedrun.state import checkpoints

HEAD_DIM = 128
ATTENTION_SCALE = 0.12
SOFTCAP = 15.0
NORM_EPSILON = torch.finfo(torch.float32).eps

# ---------------------------------------------------------------------------------------------------------- settings


@dataclass(frozen=True)
class Settings:
    train_files: str = setting(fineweb.TRAIN_FILES, "glob of training shards, read in name order")
    val_files: str = setting(fineweb.VAL_FILES, "glob of validation shards")
    repeat_data: bool = setting(False, "start the training shards again when they run out")

    vocab_size: int = setting(50304, "rows of the embedding and the head", least=1, most=65536)
    num_layers: int = setting(12, "blocks", least=1)
    model_dim: int = setting(768, "width, a multiple of 128", least=HEAD_DIM)
    seq_len: int = setting(1024, "tokens in a row", least=1)

    batch_tokens: int = setting(524288, "tokens in a step, over all ranks", least=1)
    microbatch_seqs: int = setting(0, "most rows in one pass; 0 for the most that fit, up to 64", least=0)
    steps: int = setting(3350, "optimizer steps; the learning rates reach 0 at the end", least=1)
    seed: int = setting(0, "seed of the initial weights, and of anything random in a step", least=0, most=2**63 - 1)

    muon_lr: float = setting(0.035, "Muon's rate, for the hidden matrices", least=0)
    muon_weight_decay: float = setting(0.025, "Muon's decoupled decay", least=0)
    muon_momentum: float = setting(0.95, "Muon's momentum", least=0, below=1)
    embed_lr: float = setting(0.3, "AdamW's rate for embedding tables", least=0)
    head_lr: float = setting(1 / 320, "AdamW's rate for the head's matrix", least=0)
    vector_lr: float = setting(0.01, "AdamW's rate for gains, biases and whatever else is not a matrix", least=0)
    adam_weight_decay: float = setting(0.0, "AdamW's decoupled decay", least=0)
    adam_beta1: float = setting(0.8, "AdamW's momentum", least=0, below=1)
    adam_beta2: float = setting(0.95, "AdamW's momentum for squared gradients", least=0, below=1)
    warmup_steps: int = setting(0, "first steps, over which the rates rise in a line", least=0)
    cooldown_frac: float = setting(0.7, "last share of the run, over which the rates fall in a line", least=0, most=1)

    val_tokens: int = setting(10485760, "tokens in a validation", least=1)
    val_every: int = setting(125, "steps between validations; 0 for the first and last only", least=0)
    val_every_late: int = setting(25, "steps between further validations in the last tenth; 0 for none", least=0)

    ffn_cache: Literal["dense", "bitsparse", "checkpoint"] = setting("bitsparse", "dense, bitsparse or checkpoint")
    arena_density: float = setting(0.25, "arena size, as a share of one dense hidden tensor a layer", least=0, most=1)
    sign_packing: bool = setting(False, "store BitSparse values in 15 bits")
    lean: bool = setting(True, "let kernels that keep less stand in for the pieces of the model that they compute")
    attention_cache: Literal["keep", "recompute"] = setting("keep", "keep q, k and v, or with lean recompute them")
    fp8: bool = setting(False, "with lean, run the MLPs' and the head's matmuls in FP8; this changes the results")
    deterministic: bool | Literal["auto"] = setting("auto", "with lean, repeat a run to the bit; auto if that is free")
    compile: bool = setting(True, "torch.compile the model, or with lean whatever no kernel stands in for")
    replay: bool = setting(True, "replay passes as CUDA graphs")
    verify: bool = setting(False, "before training, check the compiled model's gradients against plain PyTorch's")
    memory_cap_gb: float = setting(0.0, "GiB that PyTorch may take on each GPU; 0 for all", least=0)

    init_from: str = setting("", "state dict, checkpoint or run folder with the initial weights")
    out_dir: str = setting("runs/speedrun", "folder for log.txt, metrics.jsonl and checkpoints")
    save_every: int = setting(250, "steps between checkpoints; 0 to save only at the end or when stopped", least=0)
    keep_checkpoints: int = setting(2, "newest checkpoints to keep", least=1)
    resume: bool = setting(False, "continue from the newest checkpoint in out_dir")
    rank_timeout: int = setting(600, "seconds that a rank may keep the others waiting", least=1, most=10**6)

    wandb: bool | Literal["online", "offline"] = setting(False, "online, offline, or true to follow WANDB_MODE")
    wandb_project: str = setting("bitsparse", "wandb project")
    wandb_group: str = setting("", "wandb group; by default made from the model's size and the batch")

    def __post_init__(self) -> None:
        units = {"model_dim": ("the head size", HEAD_DIM)}
        units["batch_tokens"] = units["val_tokens"] = ("seq_len", self.seq_len)
        for name, (what, unit) in units.items():
            if (value := getattr(self, name)) % unit:
                nearest = max(1, value // unit) * unit
                raise Refusal(f"{name} {value} is not a multiple of {what}, {unit}; try --{name} {nearest}")
        needing_lean = {
            "fp8": self.fp8,
            "deterministic": self.deterministic is True,
            "attention_cache = recompute": self.attention_cache == "recompute",
        }
        for name, is_set in needing_lean.items():
            if is_set and not self.lean:
                raise Refusal(f"{name} needs lean; pass --lean true")

    def microbatch_rows(self, world_size: int) -> int:
        """The most rows, up to microbatch_seqs, that divide a rank's share: every pass then has one shape."""
        rows = self.batch_tokens // self.seq_len
        if rows % world_size:
            raise Refusal(
                f"a batch of {rows} rows does not divide among {world_size} ranks; "
                f"use a rank count that divides {rows}, or make batch_tokens a multiple of {world_size * self.seq_len}"
            )
        rows //= world_size
        return max(size for size in range(1, min(rows, self.microbatch_seqs or 64) + 1) if rows % size == 0)

    def validates_at(self, step: int) -> bool:
        late = self.val_every_late if self.val_every and 10 * step >= 9 * self.steps else 0
        return step in (0, self.steps) or any(every and step % every == 0 for every in (self.val_every, late))

    def saves_at(self, step: int) -> bool:
        return step == self.steps or (self.save_every > 0 and step % self.save_every == 0)


# ------------------------------------------------------------------------------------------------------------- model


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=NORM_EPSILON)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (rms_norm(x) * self.gains.type_as(x)).type_as(x)


class Linear(nn.Module):
    """Parameters stay in fp32 and are cast to the activations' type at use."""

    def __init__(self, fan_in: int, fan_out: int, zero: bool = False) -> None:
        super().__init__()
        shape = (fan_out, fan_in)
        self.weight = nn.Parameter(torch.zeros(shape) if zero else torch.randn(shape) * math.sqrt(0.33 / fan_in))
        self.bias = nn.Parameter(torch.zeros(fan_out))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.type_as(x), self.bias.type_as(x))


class Rotary(nn.Module):
    """Turns channel i with channel i + 64. Half of the pairs have frequency 0 and stay as they are."""

    angular_freq: Tensor

    def __init__(self) -> None:
        super().__init__()
        turning = 1024.0 ** -torch.linspace(0, 1, HEAD_DIM // 4)
        self.register_buffer("angular_freq", F.pad(turning, (0, HEAD_DIM // 4)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.size(1), dtype=torch.float32, device=x.device)
        angle = positions[:, None, None] * self.angular_freq
        cos, sin = angle.cos(), angle.sin()
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = Linear(width, width), Linear(width, width), Linear(width, width)
        self.proj = Linear(width, width, zero=True)
        self.rotary = Rotary()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, HEAD_DIM)) for linear in (self.q, self.k, self.v))
        q, k = self.rotary(rms_norm(q).type_as(x)), self.rotary(rms_norm(k).type_as(x))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=ATTENTION_SCALE)
        return self.proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """Up, ReLU, square, down. ffn_cache chooses what backward gets to keep of the hidden tensor in the middle."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = Linear(width, 4 * width)
        self.proj = Linear(4 * width, width, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.fc(x).relu().square())


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn = RMSNorm(width), Attention(width)
        self.norm2, self.mlp = RMSNorm(width), MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    arena = compiling.ArenaAttribute()  # that of the compiled model, to look at or to replace

    def __init__(self, settings: Settings, arena: bitsparse.Arena | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.arena = arena
        self.embed = nn.Embedding(settings.vocab_size, settings.model_dim).bfloat16()  # so all activations are bf16
        self.norm1 = RMSNorm(settings.model_dim)
        self.blocks = nn.ModuleList(Block(settings.model_dim) for _ in range(settings.num_layers))
        self.norm2 = RMSNorm(settings.model_dim)
        self.proj = Linear(settings.model_dim, settings.vocab_size, zero=True)

    def trunk(self, tokens: Tensor) -> Tensor:
        x = self.norm1(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        z = self.proj(self.norm2(x)).float()
        return SOFTCAP * z * torch.rsqrt(z.square() + SOFTCAP**2)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten(), reduction="sum")

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The loss, summed over tokens."""
        return self.loss(self.trunk(tokens), targets)


def build_model(settings: Settings, device: torch.device) -> GPT:
    """The model with its initial weights. Compiled, it has a kernel wherever it computes just what that kernel does."""
    torch.manual_seed(settings.seed)
    model = GPT(settings)  # drawn on the CPU, so a seed means the same on any device
    if settings.init_from:
        checkpoints.initialize(model, settings.init_from, settings)
    model = bitsparse.compile(model.to(device), **compiling.arguments(settings))
    compiling.reserve_arena(model, settings)
    return model


# -------------------------------------------------------------------------------------------------------- optimizers


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards 1, by Newton-Schulz iteration in bf16."""
    tall = matrices.size(1) > matrices.size(2)
    x = (matrices.mT if tall else matrices).to(torch.bfloat16, memory_format=torch.contiguous_format)
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(12):
        a = x @ x.mT
        # Both left factors are symmetric. Transposed, they are ten times faster on a CPU without bf16 units.
        b = torch.baddbmm(a, a.mT, a, beta=-1.5, alpha=0.5)  # B = 0.5 A² - 1.5 A
        x = torch.baddbmm(x, b.mT, x, beta=2)  # X = 2 X + B X
    return x.mT if tall else x


class Muon(optimizing.Sharded):
    """Orthogonalized momentum. Matrices of one shape form a stack, and each rank works on its share of each stack."""

    def __init__(self, matrices: Iterable[tuple[str, Tensor]], lr: float, weight_decay: float, momentum: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum, (rows, columns) = group["lr"], group["momentum"], group["params"][0].shape
            directions = self.my_gradients(group)  # [this rank's matrices, rows, columns]
            if buffers := self.my_state(group, "momentum"):
                torch._foreach_lerp_(buffers, directions.unbind(), 1 - momentum)
                torch._foreach_lerp_(directions.unbind(), buffers, momentum)
            step_size = lr * math.sqrt(max(1, rows / columns))
            self.apply(group, orthogonalize(directions), step_size, decay=lr * group["weight_decay"])


def build_optimizers(model: GPT, settings: Settings | None = None) -> list[Optimizer]:
    """Muon for the hidden matrices, AdamW for the rest. Stepping them needs the process group: see ranks.joined."""
    settings, named = settings or Settings(), list(model.named_parameters())
    tables, head = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}, {model.proj.weight}
    matrices = [(name, p) for name, p in named if p.ndim == 2 and p not in tables | head]
    groups = [
        {"params": [p for _, p in named if p in tables], "lr": settings.embed_lr},
        {"params": [p for _, p in named if p in head - tables], "lr": settings.head_lr},
        {"params": [p for _, p in named if p.ndim != 2], "lr": settings.vector_lr},
    ]
    betas = settings.adam_beta1, settings.adam_beta2
    optimizers = [
        Muon(matrices, lr=settings.muon_lr, weight_decay=settings.muon_weight_decay, momentum=settings.muon_momentum),
        AdamW(groups, betas=betas, eps=1e-10, weight_decay=settings.adam_weight_decay, fused=True),
    ]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
    return optimizers


# ---------------------------------------------------------------------------------------------------------- one step


def forward_backward(model: GPT, inputs: Tensor, targets: Tensor, sum_over_ranks: bool = False) -> Tensor:
    """Add one microbatch to the gradients, and return its summed loss."""
    loss = model(inputs, targets)
    loss.backward()
    if sum_over_ranks:
        gradients.sum_over_ranks(model)
    return loss.detach()


def update(optimizers: list[Optimizer], step: int, steps: int, settings: Settings | None = None) -> None:
    """Apply and clear the gradients. The rates rise in a line, hold, then fall in a line; step counts from 0."""
    settings = settings or Settings()
    rising = (step + 1) / settings.warmup_steps if settings.warmup_steps else 1
    falling = (1 - step / steps) / settings.cooldown_frac if settings.cooldown_frac else 1
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(rising, 1, falling)
        optimizing.fill_gradients(optimizer)
        optimizer.step()
        optimizer.zero_grad()


# ---------------------------------------------------------------------------------------------------------- the loop


def train(settings: Settings, device: torch.device) -> int:
    """Run to the end, or until a signal. Returns the exit code."""
    with Run(settings, device, __file__) as run:  # logs, saves, and stops on a signal
        model = build_model(run.initial_settings, device)
        optimizers = build_optimizers(model, settings)
        run.start(model, optimizers, forward_backward)  # resumes, compiles, and fits the microbatch

        for step in run.steps():
            if settings.validates_at(step):
                run.validate()  # the mean cross-entropy of model.logits(model.trunk(tokens))
            if step == settings.steps:
                break

            losses = [forward_backward(model, inputs, targets) for inputs, targets in run.microbatches()]
            run.sum_gradients()
            update(optimizers, step, settings.steps, settings)
            run.end_step(torch.stack(losses).sum())
    return run.exit_code


def main() -> None:
    memory.configure_allocator()
    store = ranks.meet()
    with ranks.exit_on_refusal(store):
        settings = wandb_run.under_agent(read_settings(Settings))
        machine.check(settings)
        device = ranks.own_device()
        with memory.refusing_out_of_memory(asdict(settings)), ranks.joined(device, store, settings.rank_timeout):
            code = train(settings, device)
    sys.exit(code)


if __name__ == "__main__":
    main()
