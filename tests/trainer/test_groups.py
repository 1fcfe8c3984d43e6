"""What travels in which process group, and what the user is told when a group fails."""

import pytest
import torch
import torch.distributed as dist

import train_gpt
from speedrun import ranks
from speedrun.hardware import memory
from speedrun.state.optimizer_state import OptimizerState

import toy

SYSTEM, CUDA, REMOTE = "unhandled system error", "unhandled cuda error", "remote process exited"
NO_SHM = (
    "Error while creating shared memory segment /dev/shm/nccl-Xy12ab (size 9637888), error: No space left on device"
)


@pytest.mark.parametrize(
    ("kind", "text", "cure"),
    [
        (SYSTEM, NO_SHM, "--shm-size"),
        (CUDA, "Failed to CUDA calloc 10485760 bytes", "memory_cap_gb"),
        (CUDA, "Cuda failure 2 'out of memory'", "memory_cap_gb"),
        ("invalid usage", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "--nproc_per_node"),
        (SYSTEM, "Call to ibv_reg_mr failed with error Cannot allocate memory", "ulimit -l"),
        (SYSTEM, "Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        (REMOTE, "socketPollConnect to 127.0.0.1<4000> failed with error No route to host", "NCCL_SOCKET_IFNAME"),
        (REMOTE, "socketProgress: Connection closed by remote peer localhost<4000>", "--resume true"),
        (CUDA, "Cuda failure 217 'peer access is not supported between these two devices'", "NCCL_DEBUG=INFO"),
    ],
)
def test_an_error_of_nccl_keeps_its_text_and_gets_its_cure(kind, text, cure, refusal, monkeypatch, tmp_path):
    error = dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:94, {kind}, NCCL version 2.28.9\nLast error:\n{text}")

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(dist, "init_process_group", fail)
    line = refusal(*toy.flags(toy.tiny_run(tmp_path)))
    assert text in line and cure in line.partition(text)[2]
    assert memory.is_out_of_memory(error) == (cure == "memory_cap_gb")


def test_gloo_without_an_interface_names_its_variable(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    line = refusal(*toy.flags(toy.tiny_run(tmp_path)))
    assert "absent0" in line and "set GLOO_SOCKET_IFNAME" in line


def test_numbers_and_saved_state_stay_out_of_the_group_that_is_nccls_on_gpus():
    result = toy.finish(toy.start(*toy.on_ranks(2), __file__, env=toy.environment_with_root()))
    assert result.returncode == 0, result.stderr


def gather_and_collect():
    settings = train_gpt.Settings(**toy.TINY, lean=False, compile=False)
    model = train_gpt.build_model(settings, toy.CPU)
    muon, *_ = optimizers = train_gpt.build_optimizers(model, settings)
    state = OptimizerState(model, optimizers)
    for group in muon.param_groups:
        muon.my_state(group, "momentum")
    in_main_group, in_both = dist.group.WORLD._get_sequence_number_for_group(), ranks.collectives_started()

    gathered = ranks.gather([ranks.rank(), 2**40 + 1])
    assert gathered.dtype == torch.float64 and gathered.tolist() == [[0, 2**40 + 1], [1, 2**40 + 1]]
    assert ranks.collectives_started() == in_both + 1
    assert len(state.collect()["optimizer"]) == len(muon.state_dict()["state"]) == 6
    assert dist.group.WORLD._get_sequence_number_for_group() == in_main_group


if __name__ == "__main__":
    with ranks.joined(toy.CPU):
        gather_and_collect()
