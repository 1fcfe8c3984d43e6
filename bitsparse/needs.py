"""What a machine must have for the kernels to run. Each function names one lack and its cure, or returns None.

Without these checks, PyTorch takes a GPU that it cannot use for no GPU, and Triton fails deep inside its first launch.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

_OLDEST_GENERATION = 8  # of compute capability: the first with bf16
_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_CUDA_12_8_DRIVER = 570
_TORCH = "2.11.0"  # it has builds for CUDA 12.6, 12.8 and 13.0
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_ON_A_CPU = "to use the CPU, set CUDA_VISIBLE_DEVICES=-1"


def unusable_gpus() -> str | None:
    """There are GPUs, they were not hidden on purpose, and torch cannot use them."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
        counted = torch.cuda.device_count()  # from the driver's own library, which works when CUDA does not
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return None
    report = _nvidia_smi()
    if "Failed to initialize NVML" in report:
        return f"nvidia-smi says '{report.splitlines()[0]}'; reboot, or restart the container; {_ON_A_CPU}"
    if "couldn't communicate" in report and _has_nvidia_card():  # the program is also in images that run on CPUs
        return f"no NVIDIA driver is running; install driver 580 or newer for this kernel, and reboot; {_ON_A_CPU}"
    drivers = [int(major) for major in re.findall(r"^(\d+)\.[\d.]+$", report, re.MULTILINE)]
    if not (drivers or counted):
        return None

    cuda = torch.version.cuda
    needed = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0) if cuda else 0
    driver = min(drivers, default=_OLDEST_DRIVER[12])
    if driver < _OLDEST_DRIVER[12]:
        problem = f"NVIDIA driver {driver} is too old for any torch from {_TORCH} on; install driver 580 or newer"
    elif not cuda:
        problem = f"this machine has a GPU, but torch {torch.__version__} has no CUDA; run: {_install_torch(driver)}"
    elif driver < needed:
        has = f"this machine has {driver}" if drivers else "it cannot use this machine's"
        problem = f"torch {torch.__version__} needs NVIDIA driver {needed}, and {has}; run: {_install_torch(driver)}"
    elif visible and not counted:
        problem = f"CUDA_VISIBLE_DEVICES is {visible}, which names no GPU here; run: unset CUDA_VISIBLE_DEVICES"
    else:
        said = f" ({str(complaints[0].message).partition(' (Triggered')[0]})" if complaints else ""
        problem = f"this machine has a GPU, but CUDA does not start{said}; reboot, or ask whoever provides the machine"
    return f"{problem}; {_ON_A_CPU}"


def old_card(index: int) -> str | None:
    """The GPU is older than the kernels need."""
    major, minor = torch.cuda.get_device_capability(index)
    if torch.version.hip or major >= _OLDEST_GENERATION:
        return None
    return (
        f"GPU {index} has compute capability {major}.{minor}, and the kernels need {_OLDEST_GENERATION}.0; "
        "use an A100, an RTX 30 or a newer card"
    )


def no_fp8(index: int) -> str | None:
    """The GPU has no FP8 matmuls."""
    major, minor = torch.cuda.get_device_capability(index)
    if not torch.version.hip and (major, minor) >= (8, 9):
        return None
    return (
        f"GPU {index} has compute capability {major}.{minor}, and FP8 needs NVIDIA's 8.9; use an H100 or a newer card"
    )


def card_unknown_to_torch(index: int) -> str | None:
    """This build of torch has no code for the GPU."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code serves later cards of its generation, and PTX any later card.
    if not built or any(
        (int(a), int(b)) <= (major, minor) and (kind != "sm" or int(a) == major) for kind, a, b in built
    ):
        return None
    command = _install_torch(_CUDA_12_8_DRIVER if major >= _OLDEST_GENERATION else 0)
    return (
        f"torch {torch.__version__} has no code for GPU {index}, of compute capability {major}.{minor}; run: {command}"
    )


def no_triton() -> str | None:
    """Triton is absent, or cannot build the small C module that launches its kernels."""
    if importlib.util.find_spec("triton") is None:
        return f"the kernels need Triton; run: {_pip()} triton"
    return no_compiler("CC", ("gcc", "clang"), "c")


def no_compiler(variable: str, names: tuple[str, ...], language: str) -> str | None:
    """The compiler in this environment variable, or else the first of these names, cannot read Python.h."""
    chosen, kind = os.getenv(variable), language.upper()
    compiler = next(filter(shutil.which, names if chosen is None else [chosen]), None)
    if compiler is None and chosen is not None:
        return f"{variable} is '{chosen}', which is not a {kind} compiler on this machine; run: unset {variable}"
    if compiler is None:
        return (
            f"there is no {kind} compiler ({' or '.join(names)}); on Debian or Ubuntu, run: apt install build-essential"
        )
    include = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", "-x", language, f"-I{include}", "-"]
    result = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    if not Path(include, "Python.h").exists():
        package = "python{}.{}-dev".format(*sys.version_info)
        return f"Python's headers are not in {include}; on Debian or Ubuntu, run: apt install {package}"
    said = next((line for line in result.stderr.splitlines() if "error" in line), f"exit code {result.returncode}")
    return f"{compiler} cannot compile {kind} ({said}); on Debian or Ubuntu, run: apt install build-essential"


def _nvidia_smi() -> str:
    """The driver's version, once for each GPU, or what nvidia-smi has to say instead."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _has_nvidia_card() -> bool:
    return any(vendor.read_text().strip() == "0x10de" for vendor in _PCI_DEVICES.glob("*/vendor"))


def _pip() -> str:
    return f"{shlex.quote(sys.executable)} -m pip install"


def _install_torch(driver: int) -> str:
    build = "cu130" if driver >= _OLDEST_DRIVER[13] else "cu128" if driver >= _CUDA_12_8_DRIVER else "cu126"
    return f"{_pip()} torch=={_TORCH}+{build} --index-url https://download.pytorch.org/whl/{build}"
