"""The recipe's norms, attention and loss head, keeping as little as they can for backward.

The mathematics is the recipe's. A block keeps six tensors of model width: the stream before each of its two branches,
q, k, v and the attention's output. Whatever a norm or the rotary makes of those is computed again in backward, which
costs one pass over memory. The head never holds more than one chunk of logits.

These functions run eagerly, since they work through saved-tensor hooks; `kernels` does the fusing that the compiler
would.
"""

from .attention import attention
from .head import head_loss
from .norm import branch, embed
from .reference import EPSILON, Pending

__all__ = ["EPSILON", "Pending", "attention", "branch", "embed", "head_loss"]
