"""A compiled model inside PyTorch's own wrappers, on two ranks, with gradient accumulation."""

import contextlib
import datetime
import os

import torch
import torch.distributed as dist
from checks import error
from models import batch, build
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from bitsparse.compiler.models import plain_model, runner_of

PASSES = 3


def accumulate(model, seeds, without_sync=contextlib.nullcontext):
    device = next(model.parameters()).device
    for seed in seeds:
        with contextlib.nullcontext() if seed == seeds[-1] else without_sync():
            model(*batch(1, device, seed)).backward()


def new_model(device):
    return build(device, num_layers=1).float()


def assert_gradients(model, expected):
    for name, parameter in model.named_parameters():
        grad = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        assert error(grad, expected[name]) < 1e-5, name


def run_rank(rank, rendezvous, device):
    torch.set_num_threads(1)
    # NCCL lets two ranks share a card if each poses as a node of its own.
    os.environ.update(NCCL_HOSTID=f"node{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    backend = "nccl" if device == "cuda" else "gloo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    alone = plain_model(new_model(device))
    accumulate(alone, range(2 * PASSES))
    expected = {name: parameter.grad / 2 for name, parameter in alone.named_parameters()}
    seeds = range(rank, 2 * PASSES, 2)

    for options in {}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}:
        model = new_model(device)
        parallel = DistributedDataParallel(model, **options)
        for without_sync in parallel.no_sync, contextlib.nullcontext:
            model.zero_grad(set_to_none=False)
            accumulate(parallel, seeds, without_sync)
            assert_gradients(model, expected)
        assert runner_of(model).pieces.counts["MLP"] == 1

    model = new_model(device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    accumulate(model, seeds)
    assert_gradients(model, expected)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
    assert error(norm, nn.utils.get_total_norm(expected.values())) < 1e-5
    assert runner_of(model).pieces.counts == {"qkv": 1, "projection": 1, "MLP": 1, "head": 1}
    dist.barrier()  # or a gloo thread may free the last tensor while Python shuts down, which aborts
    dist.destroy_process_group()


def test_ddp_and_fsdp2_give_the_plain_models_gradients(tmp_path, device):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "rendezvous").as_uri(), device), nprocs=2)
