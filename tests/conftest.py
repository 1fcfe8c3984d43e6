import gc
import logging
import os
import runpy
from pathlib import Path

import pytest
import torch

# pytest puts handlers on loggers that do not propagate, and a handler on this one makes every trace slow.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True

# Inductor otherwise starts a Python for each vector instruction set of the CPU, to see whether the compiler has it.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

STARTUP = Path(__file__).parent / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
runpy.run_path(str(STARTUP / "sitecustomize.py"))


def pytest_collection_finish():
    gc.freeze()  # so that a collection does not walk through all that has been imported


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
    if not request.node.get_closest_marker("gpu"):
        return
    if torch.cuda.get_device_capability() < (8, 9) or os.getenv("TRITON_OVERRIDE_ARCH") == "sm80":
        pytest.skip("needs FP8 matmuls")
