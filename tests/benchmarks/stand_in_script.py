"""A toy trainer for the CPU, with those lines of Modded-NanoGPT's script that the experiments look for."""

import glob
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class GPT(nn.Module):
    def __init__(self, vocab_size, num_layers, model_dim):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.proj = nn.Linear(model_dim, vocab_size)

    def forward(self, inputs, targets):
        return nn.functional.cross_entropy(self.proj(self.embed(inputs)).mT, targets, reduction="sum")


def first_rows(split, count):
    path = min(glob.glob(f"data/fineweb10B/fineweb_{split}_*.bin"))
    tokens = torch.from_numpy(np.fromfile(path, "<u2", count + 1, offset=1024).astype(np.int64))
    return tokens[:-1].view(-1, 16), tokens[1:].view(-1, 16)


assert sys.argv == [__file__]
dist.init_process_group("gloo")
val_tokens = 16
batch_size = 16
mbs = 1
train_steps = 1
val_inputs, val_targets = first_rows("val", val_tokens)
model = GPT(64, 1, 128)
model.compile(backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for done in range(train_steps + 1):
    if done in (0, train_steps) and len(val_inputs):
        print(f"step:{done}/{train_steps} val_loss:{model(val_inputs, val_targets).item() / val_tokens:.5f}")
    model(*first_rows("train", batch_size // dist.get_world_size())).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    model.zero_grad()
dist.destroy_process_group()
