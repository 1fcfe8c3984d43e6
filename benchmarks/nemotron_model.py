"""transformers' Nemotron-H with random weights as sparse as trained ones, for the `nemotron` and `patch` records."""

import copy
import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import bitsparse
from bitsparse.ops import kernel_path
from speedrun.config import setting
from speedrun.errors import Refusal
from speedrun.hardware.memory import MIB

_CALIBRATION_BATCH = 4, 512  # the mean of a single sequence fits others badly


@dataclass
class Shape:
    """The defaults are those of Nemotron-H-8B."""

    pattern: str = setting(
        "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-", "the layers: M is Mamba, * attention and - an MLP"
    )
    width: int = setting(4096, "a multiple of 64; the numbers of attention and Mamba heads follow it", least=64)
    mlp_width: int = setting(21504, "hidden width of an MLP", least=1)
    vocab_size: int = setting(131072, "rows of the embedding and the head", least=3)
    density: float = setting(0.08, "nonzero share that the random MLPs are given", least=0.001, most=0.999)

    def __post_init__(self) -> None:
        if "-" not in self.pattern or set(self.pattern) - set("M*-"):
            raise Refusal(f"pattern is {self.pattern!r}; it must be made of M, * and -, with at least one -")
        if self.width % 64:
            raise Refusal(f"width is {self.width}; it must be a multiple of 64")


def check_lengths(lengths: list[int]) -> None:
    if not lengths or min(lengths) < 2:
        raise Refusal(f"lengths is {lengths}; it must list at least one length, each of 2 tokens or more")


def import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise Refusal(f"this experiment needs {error.name}; pip install transformers") from None
    return transformers


def build(shape: Shape, device: torch.device, experts: tuple[int, int] | None = None) -> Any:
    """In bf16 and in training mode. With `experts`, all and active, each MLP is a mixture, as in Nemotron 3."""
    transformers = import_transformers()
    attention_heads, mamba_heads = max(1, shape.width // 128), shape.width // 32
    mixture = {} if experts is None else {"n_routed_experts": experts[0], "num_experts_per_tok": experts[1]}
    config = transformers.NemotronHConfig(
        hybrid_override_pattern=shape.pattern.replace("-", "E") if experts else shape.pattern,
        moe_intermediate_size=shape.mlp_width,
        moe_shared_expert_intermediate_size=2 * shape.mlp_width,
        **mixture,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        vocab_size=shape.vocab_size,
        num_attention_heads=attention_heads,
        num_key_value_heads=math.gcd(attention_heads, 8),
        mamba_num_heads=mamba_heads,
        n_groups=math.gcd(mamba_heads, 8),
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    sparsify(model, shape.density)
    return model


def random_tokens(model: Any, *size: int) -> Tensor:
    return torch.randint(model.config.vocab_size, size, device=model.device)


def mlps(model: Any) -> list[Any]:
    return [layer.mixer for layer in model.model.layers if layer.block_type == "mlp"]


def _mixtures(model: Any) -> list[Any]:
    return [layer.mixer for layer in model.model.layers if layer.block_type == "moe"]


@torch.no_grad()
def sparsify(model: Any, density: float) -> None:
    """Makes `density` of each MLP's activations nonzero.

    These MLPs have no bias to lower. So all embeddings get a common part, and each up projection is tilted against the
    mean of its inputs, which then acts as a bias. Routers ignore that mean, which would favour a few experts.
    """
    embeddings = model.get_input_embeddings().weight
    embeddings.normal_().add_(torch.randn_like(embeddings[0]))

    def tilt(mixer: Any, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2).float()
        mean = F.normalize(x.mean(0), dim=0)

        def level(matrix: Tensor) -> Tensor:
            weight = matrix.flatten(0, -2).float()
            return weight.addr_(weight @ mean, mean, alpha=-1)

        routed = hasattr(mixer, "experts")
        if routed:
            mixer.gate.weight.copy_(level(mixer.gate.weight))
        for up in (mixer.experts.up_proj, mixer.shared_experts.up_proj.weight) if routed else (mixer.up_proj.weight,):
            weight = level(up)
            # An activation is nonzero where this ratio exceeds the slope.
            ratios = x @ weight[:1024].T / (x @ mean)[:, None]
            up.copy_(weight.sub_(ratios.quantile(1 - density) * mean).view_as(up))

    hooks = [mixer.register_forward_pre_hook(tilt) for mixer in mlps(model) + _mixtures(model)]
    model.model(random_tokens(model, *_CALIBRATION_BATCH), use_cache=False)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def nonzero_share(model: Any, ids: Tensor) -> float:
    shares: list[float] = []

    def count(_: nn.Module, args: object, activation: Tensor) -> None:
        shares.append(int(activation.count_nonzero()) / activation.numel())

    blocks = mlps(model) + [mixture.experts for mixture in _mixtures(model)]
    hooks = [block.act_fn.register_forward_hook(count) for block in blocks]
    try:
        model.model(ids, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return statistics.fmean(shares)


def arm_of(model: Any, arm: str) -> Any:
    """A model that shares these weights and differs only in what its MLPs keep for backward."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for mlp in mlps(twin):
        if arm == "checkpoint":
            mlp.forward = functools.partial(checkpoint, mlp.forward, use_reentrant=False)
        elif arm == "one_tensor":
            from benchmarks.one_tensor import one_tensor_ffn  # imports Triton

            up, down = mlp.up_proj, mlp.down_proj
            weights = {"w_up": up.weight, "w_down": down.weight, "b_up": up.bias, "b_down": down.bias}
            mlp.forward = functools.partial(one_tensor_ffn, **weights, activation=model.config.mlp_hidden_act)
        elif arm == "hook_path":
            mlp.act_fn.register_forward_hook(lambda *_: None)  # A layer with a hook cannot be fused away.
    if arm in ("bitsparse", "hook_path"):
        bitsparse.patch(twin)
    return twin


def loss_of(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def arena_use(model: Any) -> dict[str, float]:
    """Of a patched model's last pass."""
    stats = bitsparse.arena_stats(model)[model.device]
    sizes = {"arena_mib": stats.capacity_bytes / MIB, "arena_demand_mib": stats.demand_bytes / MIB}
    return sizes | {"arena_miss_share": stats.missed_tiles / stats.tiles}


def settle(step: Callable[[], object], device: torch.device) -> None:
    """Compiles kernels, and lets an arena learn its size: it reads one pass's demand while the next one runs."""
    for _ in range(2):
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def kernels(model: Any, tokens: int) -> str:
    return kernel_path(tokens, model.config.hidden_size, model.config.intermediate_size, model.dtype, model.device)
