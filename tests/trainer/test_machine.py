"""What the machine lacks is refused in one line, before anything is downloaded or compiled."""

import sysconfig

import pytest
import torch

import launch
import train_gpt
from bitsparse import needs
from speedrun.hardware import machine

import toy


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Makes this a machine with eight GPUs, whose only programs are a stand-in for nvidia-smi and one for gcc."""

    def make(usable=True, counted=8, smi="580.65.06", cuda="13.0", card=(9, 0), gcc="true", **variables):
        program(tmp_path, "nvidia-smi", f'echo "{smi}"')
        if gcc:
            program(tmp_path, "gcc", gcc)
        for name in ("CUDA_VISIBLE_DEVICES", "CC", "CXX"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100"])

    monkeypatch.setattr(needs, "_PCI_DEVICES", tmp_path / "bus")
    monkeypatch.setattr(machine, "host_memory", lambda: 64 << 30)
    return make


NO_DRIVER = {"usable": False, "counted": 0, "smi": "NVIDIA-SMI has failed because it couldn't communicate with it"}
LACKS = [
    (
        {"usable": False, "smi": "570.86.15"},
        "needs NVIDIA driver 580, and this machine has 570; run: .* torch==.*cu128",
    ),
    ({"usable": False, "smi": "535.104.05"}, "this machine has 535; run: .* torch==.*cu126"),
    ({"usable": False, "smi": ""}, "needs NVIDIA driver 580, and it cannot use this machine's"),
    ({"usable": False, "smi": "470.57.02"}, "driver 470 is too old"),
    ({"usable": False, "counted": 0, "cuda": None}, "has no CUDA; run: .* torch==.*cu130"),
    ({"usable": False, "counted": 0, "smi": "Failed to initialize NVML: Unknown Error"}, "restart the container"),
    ({"usable": False, "counted": 0, "CUDA_VISIBLE_DEVICES": "9"}, "run: unset CUDA_VISIBLE_DEVICES"),
    ({"usable": False}, "CUDA does not start"),
    (NO_DRIVER, "no NVIDIA driver is running"),
    ({"card": (7, 5)}, "capability 7.5, and the kernels need 8.0.*--ffn_cache dense --lean false --compile false"),
    ({"card": (12, 0)}, "has no code for GPU 0, of compute capability 12.0; run: .* torch=="),
    ({"gcc": None}, "no C compiler.*apt install build-essential"),
    ({"gcc": "echo 'error: no stdio.h' >&2; exit 1"}, "no stdio.h.*apt install build-essential"),
    ({"CC": "absent"}, "run: unset CC"),
    ({"usable": False, "CUDA_VISIBLE_DEVICES": ""}, r"no C\+\+ compiler.*or pass --compile false"),
]


@pytest.mark.parametrize(("lack", "words"), LACKS)
def test_both_commands_name_the_lack_and_its_cure_first(node, hub, refusal, tmp_path, monkeypatch, lack, words):
    node(**lack)
    (tmp_path / "bus" / "0").mkdir(parents=True)
    (tmp_path / "bus" / "0" / "vendor").write_text("0x10de\n")
    monkeypatch.chdir(tmp_path)
    line = refusal("--lean", "C\\+" not in words)  # with lean, a CPU needs no compiler
    with pytest.raises(SystemExit, match=words) as exit:
        launch.main()
    assert exit.value.code == line and not hub.downloads and not (tmp_path / "runs").exists()


def test_fp8_on_a_card_without_it(node, refusal):
    node(card=(8, 6))
    assert "FP8 needs NVIDIA's 8.9; use an H100 or a newer card, or pass --fp8 false" in refusal("--fp8", "true")
    assert "fp8 needs lean" in refusal("--fp8", "true", "--lean", "false")


def test_missing_python_headers(node, refusal, tmp_path, monkeypatch):
    node(gcc="exit 1")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "apt install python3." in refusal()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ({}, {}),
        ({"card": (8, 9)}, {"fp8": True}),
        ({"card": (7, 5), "gcc": None}, {"ffn_cache": "dense", "lean": False, "compile": False}),
        ({"usable": False, "CUDA_VISIBLE_DEVICES": ""}, {"compile": False}),
        ({"usable": False, "CUDA_VISIBLE_DEVICES": "-1"}, {"compile": False}),
        (NO_DRIVER, {"compile": False}),  # and no card
    ],
)
def test_machines_that_will_do(node, kind, changes):
    node(**kind)
    assert machine.check(train_gpt.Settings(**changes), 8) is None


def test_this_machines_compilers_will_do():
    assert needs.no_triton() is needs.no_compiler("CXX", ("g++",), "c++") is None


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE set but not RANK, MASTER_ADDR, MASTER_PORT; .* run: unset WORLD_SIZE$"),
        ({"RANK": "0"}, "RANK set but not WORLD_SIZE, .* run: unset RANK$"),
        ({"LOCAL_RANK": "3"}, "run: unset LOCAL_RANK$"),
        ({"RANK": "a", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}, "RANK is 'a'"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}, "no RANK 2 of WORLD_SIZE 2"),
    ],
)
def test_only_some_of_torchruns_variables(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"^error: .*{words}"):
        train_gpt.main()


def test_variables_that_describe_one_process_are_harmless(tmp_path, monkeypatch):
    for name, value in {"WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "RANK": ""}.items():
        monkeypatch.setenv(name, value)
    settings = toy.tiny_run(tmp_path, steps=1)
    toy.train_here(settings)
    assert len(toy.losses(settings, "train_loss")) == 1


def test_a_model_beyond_main_memory(refusal, tmp_path, monkeypatch):
    assert "GiB of main memory" in refusal(*toy.flags(toy.tiny_run(tmp_path, model_dim=128000, num_layers=12)))
    (tmp_path / "limit").write_text("1048576\n")
    (tmp_path / "none").write_text("max\n")
    monkeypatch.setattr(machine, "CONTAINER_LIMITS", [tmp_path / name for name in ("none", "limit", "absent")])
    assert "lower model_dim or num_layers" in refusal(*toy.flags(toy.tiny_run(tmp_path)))
