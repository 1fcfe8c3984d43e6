"""The kernels of routed experts and of LoRA's dropout compile for a GPU, with none present."""

import pytest
import torch
from offline_build import building_for

from bitsparse.kernels.portable import dropout, routed
from bitsparse.reference.routing import route
from bitsparse.storage.format import Tiles, new_index, new_store


@pytest.mark.parametrize(("capability", "shared_bytes"), [(86, 99 << 10), (90, 227 << 10)])
def test_they_compile(capability, shared_bytes):
    routing, weights = route(torch.zeros(16, 6, dtype=torch.int64), 3), torch.empty(16, 6)
    x, hidden, w_up = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((96, 256), (96, 1856), (3, 1856, 256)))
    tiles, bits = Tiles(*new_index(58, x), new_store(0, x.device), False), torch.empty(22272, dtype=torch.uint8)
    with building_for(capability) as built:
        routed.combine(x, routing, weights)
        routed.combine(x, routing, None)
        routed.differentiate_routed(hidden, hidden, routing, weights, squared=True)
        routed.recompute_routed(hidden, tiles, x, w_up, routing.ends)
        dropout.drop(hidden, bits, hidden > 0)
        dropout.drop(hidden, bits)
    assert len(built) == 6
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= shared_bytes for kernel in built)
