"""Runs the kernel tests on the CPU. Triton picks its interpreter on import, so they need a process of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest


@pytest.mark.skipif(numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0", reason="Triton 3.6 needs numpy below 2.4")
def test_kernels_equal_the_reference_under_the_interpreter():
    here = Path(__file__).parent
    files = [here / "library" / "test_tile_kernels.py", here / "lean" / "test_lean_kernels.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout
