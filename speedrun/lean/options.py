"""What the stand-ins keep for backward. They read this at each call, so a change needs no new trace."""

from dataclasses import dataclass

from bitsparse import Arena

# Each chunk reads and writes the whole fp32 gradient of the head, which its matmul hides at this size.
HEAD_CHUNK = 8192


@dataclass
class Options:
    ffn_cache: str = "dense"
    arena: Arena | None = None  # with none, BitSparse gives each MLP's values a tensor of their exact size
    sign_packing: bool = False
    recompute_attention: bool = False
    head_chunk: int = HEAD_CHUNK  # tokens whose logits exist at one time
