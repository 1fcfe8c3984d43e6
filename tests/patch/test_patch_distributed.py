"""DDP, FSDP2 and tensor parallelism on two gloo ranks, with a fused block and a hooked one. Needs only torch."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from patch_support import Unproven, assert_equal_gradients, mlp, pair, recomputed_tiles, rows, saved_bytes, stack
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import bitsparse


def ddp_step(model, rank):
    with model.no_sync():
        model(rows(seed=rank)).square().sum().backward()
    nbytes, loss = saved_bytes(model, lambda m: m(rows(seed=2 + rank)).square().sum())
    loss.backward()
    return nbytes, {name.removeprefix("module."): p.grad for name, p in model.named_parameters()}


def fsdp_step(model, rank):
    for seed in rank, 2 + rank:
        nbytes, loss = saved_bytes(model, lambda m, seed=seed: m(rows(seed=seed)).square().sum())
        loss.backward()
    return nbytes, {name: p.grad.full_tensor() for name, p in model.named_parameters()}


def sharded(model, linears=False):
    mesh = init_device_mesh("cpu", (2,))
    for module in *([model[0][0], model[0][2]] if linears else []), *model, model:
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(trains):
    """Its hidden tensors are shards, or wrappers around them, so the patch can only say that it is idle."""
    models = pair(stack(1)[0].requires_grad_(trains))
    for model in models:
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = rows().requires_grad_()
    with pytest.warns(RuntimeWarning, match="saves nothing.*sharded"):
        assert torch.equal(*(torch.autograd.grad(model(x).square().sum(), x)[0] for model in models))


def run_rank(rank, rendezvous):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(0)
    base = nn.Sequential(mlp(), mlp(Unproven()), mlp())
    alone = copy.deepcopy(base)
    (sum(alone(rows(seed=seed)).square().sum() for seed in range(4)) / 2).backward()
    expected = {name: p.grad for name, p in alone.named_parameters()}

    for wrap, step, fused in (
        (DistributedDataParallel, ddp_step, 2),
        (sharded, fsdp_step, 2),
        (lambda model: sharded(model, linears=True), fsdp_step, 1),  # a sharded linear layer has to be called
    ):
        before, _ = step(wrap(copy.deepcopy(base)), rank)
        for patch_first in True, False:
            model = copy.deepcopy(base)
            if patch_first:
                bitsparse.patch(model)
            model = wrap(model)
            if not patch_first:
                bitsparse.patch(model)
            with recomputed_tiles() as counts:
                after, actual = step(model, rank)
            assert_equal_gradients(actual, expected)
            assert counts[fused:] == [0] * fused
            assert after < 0.75 * before
    for trains in True, False:
        tensor_parallel(trains)
    dist.barrier()  # or a gloo thread may free the last tensor while Python shuts down, which aborts
    dist.destroy_process_group()


def test_ddp_with_no_sync_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
