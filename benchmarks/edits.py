"""Edits that researchers make to the recipe, as changes to the text of train_gpt.py."""

import sys
from pathlib import Path
from types import ModuleType

import train_gpt
from speedrun.errors import Refusal

_ROTARY, _BRANCHES = "self.rotary = Rotary()", "x + self.attn(self.norm1(x))\n        return x + self.mlp"
_CAP = "SOFTCAP * z * torch.rsqrt(z.square() + SOFTCAP**2)"
_LOSS = 'return F.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten(), reduction="sum")'
_FREQUENCIES = "F.pad(turning, (0, HEAD_DIM // 4)), persistent=False)"

# Each key is text that the recipe has once, and its value takes its place.
EDITS = {
    "attention_gate": {
        _ROTARY: f"{_ROTARY}\n        self.gate = Linear(12, width // HEAD_DIM, zero=True)",
        "self.proj(y.transpose(1, 2).flatten(2))": (
            "self.proj((y.transpose(1, 2) * self.gate(x[..., :12]).sigmoid()[..., None]).flatten(2))"
        ),
    },
    "value_embeddings": {  # three tables, which the layers take in turn
        _ROTARY: f"{_ROTARY}\n        self.mix = nn.Parameter(torch.tensor([1.0, 0.1]))",
        "def forward(self, x: Tensor) -> Tensor:\n        q, k, v": "def forward(self, x, values):\n        q, k, v",
        "        q, k, v = q.transpose": (
            "        v = self.mix[0] * v + self.mix[1] * values.view_as(v)\n        q, k, v = q.transpose"
        ),
        "def forward(self, x: Tensor) -> Tensor:\n        x = x + self.attn(self.norm1(x))": (
            "def forward(self, x, values):\n        x = x + self.attn(self.norm1(x), values)"
        ),
        "        self.blocks = ": (
            "        tables = (nn.Embedding(settings.vocab_size, settings.model_dim) for _ in range(3))\n"
            "        self.values = nn.ModuleList(tables).bfloat16()\n        self.blocks = "
        ),
        "for block in self.blocks:\n            x = block(x)": (
            "values = [table(tokens) for table in self.values]\n"
            "        for at, block in enumerate(self.blocks):\n            x = block(x, values[at % 3])"
        ),
    },
    "residual_scalars": {
        "MLP(width)\n": "MLP(width)\n        self.keep = nn.Parameter(torch.ones(2))\n",
        _BRANCHES: "self.keep[0] * x + self.attn(self.norm1(x))\n        return self.keep[1] * x + self.mlp",
    },
    "tanh_cap": {_CAP: "SOFTCAP * (z / SOFTCAP).tanh()"},
    "sigmoid_cap": {_CAP: "2 * SOFTCAP * (2 * z / SOFTCAP).sigmoid()"},
    "z_loss": {
        _LOSS: (
            "logits = self.logits(x).flatten(0, 1)\n"
            "        penalty = 1e-2 * logits.logsumexp(-1).square().sum()\n"
            '        return F.cross_entropy(logits, targets.flatten(), reduction="sum") + penalty'
        )
    },
    "label_smoothing": {'reduction="sum"': 'reduction="sum", label_smoothing=0.1'},
    "rotary_tables": {  # for rows of up to 2,048 tokens
        _FREQUENCIES: (
            f"{_FREQUENCIES}\n"
            "        angle = torch.arange(2048)[:, None, None] * self.angular_freq\n"
            '        self.register_buffer("cos", angle.cos(), persistent=False)\n'
            '        self.register_buffer("sin", angle.sin(), persistent=False)'
        ),
        "angle.cos(), angle.sin()": "self.cos[: x.size(1)], self.sin[: x.size(1)]",
    },
    "rotary_before_norm": {
        f"self.rotary(rms_norm({name}).type_as(x))": f"rms_norm(self.rotary({name})).type_as(x)" for name in "qk"
    },
    "narrow_k_and_v": {  # a third of the heads, or one
        "self.q, self.k, self.v = Linear(width, width), Linear(width, width), Linear(width, width)": (
            "narrow = max(1, width // HEAD_DIM // 3) * HEAD_DIM\n"
            "        self.q, self.k, self.v = Linear(width, width), Linear(width, narrow), Linear(width, narrow)"
        ),
        "is_causal=True": "is_causal=True, enable_gqa=True",
    },
}


def edited_text(changes: dict[str, str]) -> str:
    text = Path(train_gpt.__file__).read_text(encoding="utf-8")
    for old, new in changes.items():
        if text.count(old) != 1:
            raise Refusal(f"train_gpt.py has {old!r} {text.count(old)} times, and an edit needs it once")
        text = text.replace(old, new)
    return text


def edited(changes: dict[str, str]) -> ModuleType:
    """A module like train_gpt, with these changes."""
    recipe = ModuleType(f"edited_recipe_{len(sys.modules)}")
    sys.modules[recipe.__name__] = recipe  # dataclasses and the tracer look a module up by its name
    exec(compile(edited_text(changes), "edited train_gpt.py", "exec"), vars(recipe))
    return recipe
