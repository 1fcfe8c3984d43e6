import logging

import pytest
import torch

# pytest puts handlers on loggers that do not propagate, and a handler on this one makes every trace slow.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def needs_fp8(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 matmuls")
