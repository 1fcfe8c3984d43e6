"""The result of `bitsparse.compile` is the user's own model in all but speed."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch._inductor.config
from checks import error
from small_gpt import (
    EVERY_PIECE,
    GPT,
    assert_close,
    assert_plain_gradients,
    batch,
    compiled,
    counts,
    gradients,
    variant,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

import bitsparse
from bitsparse.compiler import tracing
from bitsparse.compiler.models import runner_of


@pytest.fixture
def traces(monkeypatch):
    """The graphs that are traced from now on."""
    graphs = []
    build = tracing.programs.build

    def noting(plan, graph):
        graphs.append(graph)
        return build(plan, graph)

    monkeypatch.setattr(tracing.programs, "build", noting)
    return graphs


def test_parameters_and_state_dict_keys_are_the_originals():
    plain = GPT()
    model = compiled(plain)
    gradients(model)
    assert isinstance(model, GPT)
    assert list(model.state_dict()) == list(GPT().state_dict())
    assert list(map(id, model.parameters())) == list(map(id, plain.parameters()))
    assert [name for name, _ in model.named_modules()] == [name for name, _ in GPT().named_modules()]


def test_attributes_and_modes_are_shared_both_ways():
    plain = GPT()
    model = compiled(plain)
    model.step = 3
    plain.extra = nn.Linear(1, 1)
    model.eval()
    assert plain.step == 3
    assert model.extra is plain.extra
    assert not plain.training
    assert vars(plain).keys() == vars(GPT()).keys() | {"step"}


def test_the_original_and_the_methods_stay_plain(traces):
    plain = variant()()
    model = compiled(plain)
    assert torch.equal(model.forward(*batch()), plain(*batch()))
    assert not traces
    model(*batch())
    assert len(traces) == 1


def test_a_loaded_state_dict_and_an_optimizer_take_effect():
    def train(model):
        gradients(model)
        model.load_state_dict({name: 0.5 * tensor for name, tensor in model.state_dict().items()})
        gradients(model)
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        return gradients(model)

    assert_close(train(compiled(GPT())), train(GPT()))


def test_keyword_arguments_reach_the_model():
    tokens, targets = batch()
    model = compiled(GPT())
    assert error(model(targets=targets, tokens=tokens), GPT()(tokens, targets)) < 1e-6
    assert counts(model) == EVERY_PIECE


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pass_without_gradients_has_the_kernels_and_needs_no_arena(mode):
    model = compiled(GPT())
    with mode():
        loss = model(*batch())
    assert not loss.requires_grad
    assert error(loss, GPT()(*batch())) < 1e-6
    assert counts(model) == EVERY_PIECE
    assert runner_of(model).options.arena is None


def test_eval_mode_is_followed_there_and_back():
    def add(self, stream, branch):
        return stream + nn.functional.dropout(branch, 0.5, self.training)

    kind = variant(add=add)
    model = assert_plain_gradients(kind)
    runner_of(model).announce = lambda message: None
    assert_close(gradients(model.eval()), gradients(kind().eval()))
    assert_close(gradients(model.train()), gradients(kind()))


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_a_dropped_model_frees_its_weights_and_arena_as_soon_as_a_plain_one_would(is_in_a_cycle):
    holder = [compiled(GPT())]
    gradients(holder[0])
    held = [weakref.ref(next(holder[0].parameters())), weakref.ref(runner_of(holder[0]).options.arena)]
    if is_in_a_cycle:
        holder.append(holder)
    gc.collect()
    del holder
    if is_in_a_cycle:
        gc.collect()
    assert [each() is None for each in held] == [True, True]


def test_a_new_shape_is_traced_once_and_grows_the_arena(traces):
    kind = variant()
    model = compiled(kind())
    sizes = []
    for rows in 1, 4, 1, 4:
        assert_close(gradients(model, rows), gradients(kind(), rows))
        assert counts(model) == EVERY_PIECE
        sizes.append(runner_of(model).options.arena.nbytes)
    assert len(traces) == 2
    assert sizes == [sizes[0]] + [4 * sizes[0]] * 3


def test_shapes_past_the_limit_run_as_plain_pytorch(traces, monkeypatch):
    monkeypatch.setitem(tracing._SHAPES, False, 1)
    model = compiled(variant()())
    with torch.no_grad():
        model(*batch(rows=1))
        assert torch.equal(model(*batch(rows=2)), GPT()(*batch(rows=2)))
    assert len(traces) == 1
    assert "further ones are not traced" in runner_of(model).why_not_whole


def test_two_passes_may_wait_for_one_backward():
    def together(model):
        first = model(*batch(0))
        second = model(*batch(1))
        (first + 2 * second).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_close(together(compiled(GPT(), arena_density=1)), together(GPT()))


def test_casts_by_autocast_keep_every_kernel():
    plain = variant(linear=lambda self, x, layer: layer(x))(torch.bfloat16)
    model = compiled(plain)
    with torch.autocast("cpu"):
        assert error(model(*batch()), plain(*batch())) < 1e-3
    assert counts(model) == EVERY_PIECE


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel_with_many_buckets_keeps_every_kernel(one_rank, monkeypatch):
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
    model = compiled(variant()())
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.005)
    parallel.register_comm_hook(None, noop_hook)
    got = gradients(parallel)
    assert_close({name.removeprefix("module."): grad for name, grad in got.items()}, gradients(GPT()))
    assert counts(model) == EVERY_PIECE


def global_settings():
    return {
        "tracer": torch._dynamo.config.get_config_copy(),
        "inductor": torch._inductor.config.get_config_copy(),
        "autograd": torch._functorch.config.get_config_copy(),
        "modes": torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        "random state": torch.get_rng_state().tolist(),
        "class": dict(vars(GPT)),
    }


def test_no_global_setting_changes():
    plain = variant()()
    before = global_settings()
    model = compiled(plain)
    model(*batch()).backward()
    assert counts(model) == EVERY_PIECE
    assert global_settings() == before


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_a_copy_is_compiled_with_the_same_arguments_and_is_independent(duplicate):
    model = compiled(GPT(), attention_cache="recompute", arena_density=0.5)
    want = gradients(model)
    twin = duplicate(model)
    nn.init.zeros_(model.down.weight)
    assert runner_of(twin).choices == runner_of(model).choices
    assert_close(gradients(twin), want)
    assert counts(twin) == EVERY_PIECE


@pytest.mark.parametrize("wrap", [compiled, torch.compile])
def test_compiling_again_starts_from_the_plain_model(wrap):
    plain = GPT()
    model = compiled(wrap(plain), ffn_cache="dense")
    assert runner_of(model).model is plain
    assert runner_of(model).options.ffn_cache == "dense"


def test_a_function_is_refused():
    with pytest.raises(TypeError, match="takes an nn.Module, not a method"):
        bitsparse.compile(GPT().forward)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ffn_cache": "sparse"}, "ffn_cache is one of bitsparse, dense, checkpoint"),
        ({"attention_cache": "drop"}, "attention_cache is one of keep, recompute"),
        ({"arena_density": 1.5}, "from 0 to 1"),
        ({"arena_density": float("nan")}, "from 0 to 1"),
        ({"lean": False, "fp8": True}, "fp8 needs lean"),
        ({"lean": False, "attention_cache": "recompute"}, 'recompute" needs lean'),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        bitsparse.compile(GPT(), **arguments)
