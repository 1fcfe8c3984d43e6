"""Builds kernels for a GPU that is not there: inside `building_for`, a launch compiles its kernel and runs nothing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@contextlib.contextmanager
def building_for(capability):
    """Yields the list of the kernels built so far."""
    built, run = [], jit.JITFunction.run
    # Triton keeps compiled kernels by device, so each capability poses as a device of its own.
    active = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def build(self, *args, grid, warmup, **kwargs):
        built.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    with mock.patch.object(jit, "driver", SimpleNamespace(active=active)):
        with mock.patch.object(jit.JITFunction, "run", build):
            yield built
