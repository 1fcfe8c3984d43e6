"""Small models from train_gpt.py, or from an edited copy of it."""

import torch
from torch import nn

import train_gpt

WIDTH, SEQ_LEN, VOCABULARY = 256, 64, 512
SIZES = {"vocab_size": VOCABULARY, "num_layers": 2, "model_dim": WIDTH, "seq_len": SEQ_LEN, "batch_tokens": 512}


def build(device, recipe=train_gpt, **settings):
    model = recipe.build_model(recipe.Settings(**SIZES | {"compile": False} | settings), torch.device(device))
    for name, parameter in model.named_parameters():
        if "proj" in name or parameter.ndim < 2:  # zero projections would hide every gradient before them
            parameter.data += torch.randn(parameter.shape).to(device) * (0.1 if parameter.ndim < 2 else WIDTH**-0.5)
    return model


def batch(rows, device, seed=0):
    return torch.randint(VOCABULARY, (2, rows, SEQ_LEN), generator=torch.Generator().manual_seed(seed)).to(device)


def gradients(model, rows=8, passes=1, plain=False):
    """The summed loss and gradients of some passes. `plain` goes past the runner, to PyTorch alone."""
    device, total = model.proj.weight.device, 0
    model.zero_grad()
    for seed in range(passes):
        torch.manual_seed(seed)
        loss = (nn.Module.__call__ if plain else type(model).__call__)(model, *batch(rows, device, seed))
        (3 * loss).backward()
        total += loss.detach()
    return {"loss": total} | {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
