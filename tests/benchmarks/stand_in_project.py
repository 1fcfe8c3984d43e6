"""A toy model with the names that the compile experiment looks for in nanochat and in autoresearch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

DEPTH = 2


@dataclass
class GPTConfig:
    sequence_len: int = 8
    vocab_size: int = 24
    width: int = 16
    window_pattern: str = "S"


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.table = nn.Embedding(config.vocab_size, config.width)
        self.up = nn.Linear(config.width, 4 * config.width)
        self.down = nn.Linear(4 * config.width, config.width)

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def setup_optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)

    def forward(self, tokens, targets):
        x = self.table(tokens)
        x = x + self.down(self.up(x).relu().square())
        return F.cross_entropy(F.linear(x, self.table.weight).float().mT, targets)
