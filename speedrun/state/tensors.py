"""Tensors and numbers nested in lists and dicts, as a checkpoint holds them."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the nest, in which NumPy's numbers have become Python's."""
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    return change(value) if isinstance(value, Tensor) else value


def on_cpu(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), value)


def is_plain(value: Any) -> bool:
    """Whether torch.load reads its copy back with weights_only, and it refers to no parameter."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (Tensor, bool, int, float, str, type(None), torch.dtype) or isinstance(value, np.generic)


def digest(value: Any) -> str:
    """Equal for equal content."""
    return repr(
        map_tensors(
            lambda tensor: zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data), on_cpu(value)
        )
    )
