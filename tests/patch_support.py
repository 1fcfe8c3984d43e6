"""Toy models, and measurements that do not rely on the patch's own accounts."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bitsparse
from bitsparse.patching.patch import patches
from bitsparse.storage import keeping

WIDTH, HIDDEN, VOCAB = 32, 192, 50

_DECODER = dict(
    vocab_size=VOCAB, hidden_size=WIDTH, intermediate_size=HIDDEN, num_hidden_layers=2, num_attention_heads=2,
    pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
_GROUPED = _DECODER | dict(num_key_value_heads=2)
_HYBRID = {key: value for key, value in _GROUPED.items() if key != "num_hidden_layers"} | dict(
    head_dim=16, mamba_num_heads=4, mamba_head_dim=8, ssm_state_size=4, n_groups=1, chunk_size=8, n_routed_experts=2,
    moe_intermediate_size=HIDDEN, moe_shared_expert_intermediate_size=HIDDEN,
)  # fmt: skip
CONFIGS = {
    "nemotron_h": _HYBRID | dict(hybrid_override_pattern="M-*-"),
    "nemotron_h/moe": _HYBRID | dict(hybrid_override_pattern="*E"),
    "nemotron_h/latent": _HYBRID | dict(hybrid_override_pattern="*E", n_routed_experts=6, moe_latent_size=16),
    "nemotron": _GROUPED,
    "arcee": _GROUPED,
    "jais2": _GROUPED,
    "nanochat": _GROUPED,
    "persimmon": _DECODER,
    "bitnet": _GROUPED,
    "llama": _GROUPED,
    "gpt2": dict(vocab_size=VOCAB, n_embd=WIDTH, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2),
    "opt": dict(vocab_size=VOCAB, hidden_size=WIDTH, ffn_dim=HIDDEN, num_hidden_layers=2, num_attention_heads=2),
    "m2m_100": dict(
        vocab_size=VOCAB, d_model=WIDTH, encoder_ffn_dim=HIDDEN, decoder_ffn_dim=HIDDEN, encoder_layers=1,
        decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2, encoder_layerdrop=0.0,
        decoder_layerdrop=0.0, activation_dropout=0.1,
    ),
    "t5": dict(vocab_size=VOCAB, d_model=WIDTH, d_ff=HIDDEN, d_kv=16, num_layers=1, num_heads=2,
               decoder_start_token_id=0),
}  # fmt: skip


def build(family, **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split("/")[0], **CONFIGS[family] | changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config).train()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(std=0.02)
    return model


def tokens(length=32, seed=0):
    return torch.randint(3, VOCAB, (2, length), generator=torch.Generator().manual_seed(seed))


def lm_loss(model, ids):
    torch.manual_seed(1)  # the same dropout in every model
    return model(input_ids=ids, labels=ids, use_cache=False).loss


class Unproven(nn.Module):
    """Changes nothing, but the patch cannot prove so. A block with this in it takes the hook path."""

    def forward(self, x):
        return x.contiguous()


class Squared(nn.Module):
    def forward(self, x):
        return x.relu().square()


def mlp(*between):
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), *between, nn.Linear(HIDDEN, WIDTH))


def stack(blocks=3):
    torch.manual_seed(0)
    return nn.Sequential(*(mlp() for _ in range(blocks)))


def rows(count=64, seed=0):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def with_lora(model, targets, **options):
    import peft

    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def square_loss(model):
    torch.manual_seed(1)
    return model(rows()).square().sum()


def fused_calls(model, forward=square_loss):
    with recomputed_tiles() as counts:
        forward(model).backward()
    return len(counts)


def pair(model):
    """The model, and a patched copy."""
    patched = copy.deepcopy(model)
    bitsparse.patch(patched)
    return model, patched


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_equal_gradients(actual, expected):
    assert actual.keys() == expected.keys() and expected
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        if gradient.norm() < 1e-7 * largest:  # zero but for rounding, as that of a key's bias is
            assert actual[name].norm() < 1e-6 * largest, name
        else:
            assert error(actual[name], gradient) < 1e-5, name


def arena_bytes(model):
    arenas = {arena for forward in patches(model).values() for arena in forward.arenas.by_device.values()}
    return sum(arena.nbytes for arena in arenas)


class Allocations(TorchDispatchMode):
    """Follows every storage that an operator creates. Unlike saved-tensor hooks, it sees through checkpointing."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        self.storages |= {t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)} - given
        return result

    @property
    def nbytes(self):
        return sum(storage.nbytes() for storage in self.storages)


def kept_and_gradients(model, forward):
    """The bytes that are alive between forward and backward, arena included, and the gradients."""
    with Allocations() as allocations:
        loss = forward(model)
    return allocations.nbytes + arena_bytes(model), gradients(model, loss)


def saved_bytes(model, forward):
    """The bytes that autograd saves, arena included, and the loss. For compiled and sharded models."""
    storages = weakref.WeakSet()

    def note(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            storages.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = forward(model)
    return sum(storage.nbytes() for storage in storages) + arena_bytes(model), loss


@contextlib.contextmanager
def recomputed_tiles():
    """Lists, for each fused block that runs backward, the tiles that it has to recompute."""
    counts = []

    def count(*kept, reopen=keeping.reopen):
        tiles = reopen(*kept)
        counts.append(int((tiles.prefix == -1).sum()))
        assert not (tiles.complete and counts[-1])
        return tiles

    with mock.patch.object(keeping, "reopen", count):
        yield counts


def compare(dense, patched, forward, fused_blocks):
    """Checks gradients on the first pass and once settled, and that nothing misses. Returns the bytes each keeps."""
    dense_bytes, expected = kept_and_gradients(dense, forward)
    assert_equal_gradients(gradients(patched, forward(patched)), expected)
    with recomputed_tiles() as counts:
        patched_bytes, actual = kept_and_gradients(patched, forward)
    assert_equal_gradients(actual, expected)
    assert counts == [0] * fused_blocks
    return dense_bytes, patched_bytes


@contextlib.contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
