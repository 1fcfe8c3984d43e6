"""Train the Modded-NanoGPT speedrun's GPT, keeping its feed-forward activations with BitSparse.

    torchrun --nproc_per_node=8 train_gpt.py
    python train_gpt.py --config configs/short.toml --ffn_cache dense --out_dir runs/short_dense

The recipe reads top to bottom: settings, model, optimizers, one step, validation, the loop.
"""

if __name__ == "__main__":  # before the slow imports, so that an edit saved meanwhile is neither run nor logged
    from speedrun import snapshot

    snapshot.freeze(__file__)

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.utils.checkpoint import checkpoint

import bitsparse

# isort: off
from speedrun import batches, checkpoints, fineweb, lean, machine, measures, memory, optimizing, progress
from speedrun import provenance, ranks, runlog, signals, snapshot, wandb_run
from speedrun.config import read_settings, setting
from speedrun.errors import Refusal, require_finite

HEAD_DIM = 128
ATTENTION_SCALE = 0.12
SOFTCAP = 15.0
NORM_EPSILON = lean.EPSILON  # that of float32, 1.19e-7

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
    microbatch_seqs: int = setting(64, "most rows in one forward and backward pass", least=1)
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
    lean: bool = setting(True, "chunked loss head; norms and rotary recomputed in backward")
    compile: bool = setting(True, "torch.compile the model, or with lean its dense or checkpointed MLP")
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

    def microbatch_rows(self, world_size: int) -> int:
        """The most rows, up to microbatch_seqs, that divide a rank's share: every pass then has one shape."""
        rows = self.batch_tokens // self.seq_len
        if rows % world_size:
            raise Refusal(
                f"a batch of {rows} rows does not divide among {world_size} ranks; "
                f"use a rank count that divides {rows}, or make batch_tokens a multiple of {world_size * self.seq_len}"
            )
        rows //= world_size
        return max(size for size in range(1, min(rows, self.microbatch_seqs) + 1) if rows % size == 0)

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
        return (rms_norm(x) * self.gains).type_as(x)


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

    def lean_forward(self, x: Tensor) -> lean.Pending:
        weight = torch.cat([self.q.weight, self.k.weight, self.v.weight])
        bias = torch.cat([self.q.bias, self.k.bias, self.v.bias])
        y = lean.attention(x, weight, bias, self.rotary.angular_freq, ATTENTION_SCALE)
        return F.linear(y, self.proj.weight.type_as(y)), self.proj.bias


def dense_ffn(x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor, b_down: Tensor | None) -> Tensor:
    return F.linear(F.linear(x, w_up, b_up).relu().square(), w_down, b_down)


def checkpointed_ffn(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return checkpoint(dense_ffn, x, *parameters, use_reentrant=False, preserve_rng_state=False)


class MLP(nn.Module):
    """Up, ReLU, square, down. This is the only place that ffn_cache changes."""

    def __init__(self, settings: Settings, arena: bitsparse.Arena | None) -> None:
        super().__init__()
        self.fc = Linear(settings.model_dim, 4 * settings.model_dim)
        self.proj = Linear(4 * settings.model_dim, settings.model_dim, zero=True)
        self.arena, self.sign_packing = arena, settings.sign_packing
        self.plain_ffn: Callable[..., Tensor] = checkpointed_ffn if settings.ffn_cache == "checkpoint" else dense_ffn
        if settings.compile and settings.lean and arena is None:
            self.plain_ffn = torch.compile(self.plain_ffn, fullgraph=True, dynamic=False)

    def ffn(self, x: Tensor, b_down: Tensor | None) -> Tensor:
        w_up, w_down, b_up = (p.type_as(x) for p in (self.fc.weight, self.proj.weight, self.fc.bias))
        if self.arena is None:
            return self.plain_ffn(x, w_up, w_down, b_up, b_down)
        return bitsparse.ffn(x, w_up, w_down, b_up, b_down, "relu2", self.arena, self.sign_packing)

    def forward(self, x: Tensor) -> Tensor:
        return self.ffn(x, self.proj.bias.type_as(x))

    def lean_forward(self, x: Tensor) -> lean.Pending:
        return self.ffn(x, None), self.proj.bias


class Block(nn.Module):
    def __init__(self, settings: Settings, arena: bitsparse.Arena | None) -> None:
        super().__init__()
        self.norm1, self.attn = RMSNorm(settings.model_dim), Attention(settings.model_dim)
        self.norm2, self.mlp = RMSNorm(settings.model_dim), MLP(settings, arena)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, settings: Settings, arena: bitsparse.Arena | None) -> None:
        super().__init__()
        self.lean, self.arena = settings.lean, arena
        self.embed = nn.Embedding(settings.vocab_size, settings.model_dim).bfloat16()  # so all activations are bf16
        self.norm1 = RMSNorm(settings.model_dim)
        self.blocks = nn.ModuleList(Block(settings, arena) for _ in range(settings.num_layers))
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

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The loss, summed over tokens."""
        if self.lean:
            return self.lean_forward(tokens, targets)
        return F.cross_entropy(self.logits(self.trunk(tokens)).flatten(0, 1), targets.flatten(), reduction="sum")

    def lean_forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The same loss, from pieces that keep less for backward. Each branch adds the one before it to the stream."""

        def head(x: Tensor) -> Tensor:
            return lean.head_loss(x, self.proj.weight, self.proj.bias, targets, SOFTCAP)

        stream = lean.embed(tokens, self.embed.weight, self.norm1.gains)
        pending: dict[str, lean.Pending] = {}  # handed over with pop(), so that no name here outlives the addition
        for block in cast(Iterable[Block], self.blocks):
            for norm, layer in ((block.norm1, block.attn), (block.norm2, block.mlp)):
                stream, pending["out"] = lean.branch(stream, pending.pop("out", None), norm.gains, layer.lean_forward)
        return lean.branch(stream, pending.pop("out"), self.norm2.gains, head)[1]


def build_model(settings: Settings, device: torch.device) -> GPT:
    """The model with its initial weights, and in model.arena an arena for one microbatch if it uses BitSparse."""
    arena = None
    if settings.ffn_cache == "bitsparse":
        tokens = settings.microbatch_rows(ranks.count()) * settings.seq_len
        dense_bytes = settings.num_layers * tokens * 4 * settings.model_dim * torch.bfloat16.itemsize
        arena = bitsparse.Arena(int(settings.arena_density * dense_bytes), device)
    torch.manual_seed(settings.seed)
    model = GPT(settings, arena)  # drawn on the CPU, so a seed means the same on any device
    if settings.init_from:
        weights, _ = checkpoints.read_weights(settings.init_from)
        checkpoints.require_same(checkpoints.model_sizes(weights), settings, settings.init_from)
        checkpoints.load_weights(model, weights, settings.init_from)
    model.to(device)
    if settings.compile and not settings.lean:
        model.compile(fullgraph=True, dynamic=False)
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


def forward(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    if model.arena is not None:
        model.arena.reset()
    return model(inputs, targets)


def forward_backward(model: GPT, inputs: Tensor, targets: Tensor, sum_over_ranks: bool = False) -> Tensor:
    """Add one microbatch to the gradients, and return its summed loss."""
    loss = forward(model, inputs, targets)
    with ranks.summing_gradients(model.parameters()) if sum_over_ranks else nullcontext():
        loss.backward()
    return loss.detach()


def batch_gradients(model: GPT, inputs: Tensor, targets: Tensor, rows: int, stop: Callable[[], int] = int) -> Tensor:
    """Gradients summed over microbatches and ranks; returns this rank's summed loss.

    A rank that is asked to stop skips to its last microbatch, where the others wait for it. The step is then void.
    """
    *early, last = zip(inputs.split(rows), targets.split(rows), strict=True)
    losses = [forward_backward(model, *microbatch) for microbatch in early if not stop()]
    return torch.stack([*losses, forward_backward(model, *last, sum_over_ranks=True)]).sum(dtype=torch.float64)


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


# -------------------------------------------------------------------------------------------------------- validation


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no second compilation for the sake of that."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def validation_loss(model: GPT, settings: Settings, val: Tensor, stop: Callable[[], int] = int) -> float | None:
    """The mean loss over all of val, or None if any rank was asked to stop."""
    device, rows = model.proj.weight.device, settings.microbatch_rows(ranks.count())
    mine = val[:, ranks.share(val.size(1))]
    total = torch.zeros((), dtype=torch.float64, device=device)
    at = 0
    while at < mine.size(1) and not stop():
        size = rows if at + rows <= mine.size(1) else 1  # leftovers go singly, as eager logits are large
        inputs, targets = mine[:, at : at + size].contiguous().to(device)
        # A compiled model runs its training graph, and what that keeps for backward is dropped.
        with nullcontext() if settings.compile and not settings.lean and size == rows else inference():
            total += forward(model, inputs, targets).detach()
        at += size
    loss, stopped = ranks.gather([total.item(), stop()], device).sum(0).tolist()
    return None if stopped else loss / val[0].numel()


def nonzero_shares(model: GPT, val: Tensor) -> list[float]:
    """The share of each layer's hidden activations that is not zero, on the first four rows of val."""
    shares: list[Tensor] = []
    mlps = [module for module in model.modules() if isinstance(module, MLP)]
    hooks = [mlp.register_forward_pre_hook(lambda m, x: shares.append((m.fc(*x) > 0).float().mean())) for mlp in mlps]
    with inference():
        for inputs in val[0, :4].to(model.proj.weight.device):
            model.trunk(inputs[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(shares).view(-1, len(mlps)).mean(0).tolist()


# ---------------------------------------------------------------------------------------------------------- the loop


def warm_up(model: GPT, settings: Settings, val: Tensor) -> int:
    """Compile off the clock, and learn early whether a microbatch fits. On a CPU, returns the bytes that it keeps."""
    device, rows = model.proj.weight.device, settings.microbatch_rows(ranks.count())
    inputs, targets = val[:, torch.arange(rows) % val.size(1)].contiguous().to(device)
    forward_backward(model, inputs, targets, sum_over_ranks=True)
    model.zero_grad()
    return 0 if device.type == "cuda" else memory.kept_for_backward(lambda: forward(model, inputs, targets))


def train(settings: Settings, device: torch.device) -> int:
    """Run to the end, or until a signal. Returns the exit code."""
    rows, tokens = settings.microbatch_rows(ranks.count()), settings.batch_tokens
    parent, source = os.getppid(), snapshot.read(__file__)
    at, saved, notes = progress.starting_point(settings, source)
    plan = batches.plan_batches(settings.train_files, tokens, settings.steps, settings.repeat_data, at.step, at.data)
    val = batches.validation_rows(settings.val_files, settings.val_tokens, settings.seq_len, settings.vocab_size)
    batches.check_ids(plan, settings.vocab_size)

    memory.cap(settings.memory_cap_gb, device)
    model = build_model(replace(settings, init_from="") if saved else settings, device)
    optimizers = build_optimizers(model, settings)
    state = progress.State(at, settings, model, optimizers, saved)
    clock = measures.Clock(device, at.train_time_s)

    def save() -> None:
        at.train_time_s = clock.stop()
        log.sync()
        log.say(f"saved {state.save()}")

    @state.leaving_no_trace()
    def validate() -> None:
        seconds = clock.stop()
        if (loss := validation_loss(model, settings, val, stop)) is not None:
            require_finite(loss, "the validation loss", at.step)
            log.validation(at.step, loss, seconds, nonzero_shares(model, val))

    with runlog.RunLog(asdict(settings), at, source) as log:
        log.say("\n".join([*provenance.describe(asdict(settings), device), *notes]))
        log.say(f"microbatch: {rows} rows of {settings.seq_len} tokens")
        with state.leaving_no_trace():
            kept_bytes = warm_up(model, settings, val)
        loaded = batches.load_batches(plan, tokens, settings.seq_len, device)
        with signals.stop_requests(parent) as stop:
            if settings.validates_at(at.step):
                validate()
            for batch, (inputs, targets) in zip(plan, loaded, strict=True):
                clock.start()
                with state.seeded():  # by step and rank, for dropout and the like
                    loss = batch_gradients(model, inputs, targets, rows, stop)
                grad_norm = optimizing.gradient_norm(model)
                total, stopped, usage = measures.of_step(loss, model.arena, kept_bytes, stop)  # the step's one wait
                if stopped:
                    save()
                    break
                require_finite(total, "the training loss", at.step + 1)
                seconds = clock.read()
                update(optimizers, at.step, settings.steps, settings)  # a GPU does this while the host goes on
                at.step, at.data = at.step + 1, batch.position_after(tokens)
                usage |= {"lr": optimizers[0].param_groups[0]["lr"], "grad_norm": grad_norm.item() / tokens}
                log.training(at.step, total / tokens, seconds, usage)
                if settings.saves_at(at.step):
                    save()
                if settings.validates_at(at.step):
                    validate()
            if stopped := int(ranks.gather([stop()], device).max()):  # it may have cut the last validation short
                log.say(f"stopped after step {at.step}; add --resume true to continue")
    return stopped and 128 + stopped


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
