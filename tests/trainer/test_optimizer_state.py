"""Whatever an optimizer can reach comes back from a checkpoint, or is refused by name."""

import collections
import copy
import dataclasses
import enum
import functools
import io
import itertools
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from speedrun.errors import Refusal
from speedrun.state.optimizer_state import OptimizerState

TALLY = {"steps": 0}
Pair = collections.namedtuple("Pair", "tensor count")
Phase = enum.Enum("Phase", "EARLY LATE")


@dataclasses.dataclass
class Record:
    total: torch.Tensor
    count: int = 0

    def add(self):
        self.count += 1
        return self.count


class Slotted:
    __slots__ = ("count",)


class Plain(torch.optim.SGD):
    not_saved = ("scratch",)
    calls = 0

    def tally(self):
        TALLY["steps"] += 1
        Plain.calls += 1
        return TALLY["steps"] + 10 * Plain.calls


class Run:
    """A start of a tiny run. `build` adds to its optimizer as a constructor would."""

    def __init__(self, build=None, seed=0, device="cpu"):
        torch.manual_seed(seed)
        TALLY["steps"] = Plain.calls = 0
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
        self.model.register_buffer("statistic", torch.zeros(2, device=device), persistent=False)
        self.weight = self.model[0].weight
        self.optimizer = Plain(self.model.parameters(), lr=0.1, momentum=0.9)
        self.own = {}
        if build:
            build(self)
        self.state = OptimizerState(self.model, [self.optimizer], self.own)

    def saved(self):
        file = io.BytesIO()
        torch.save(self.state.collect() | {"model": self.model.state_dict()}, file)
        file.seek(0)
        return torch.load(file, weights_only=True, map_location="cpu")

    def resumed(self, build=None, **options):
        saved = self.saved()
        run = Run(build, **options)
        run.model.load_state_dict(saved["model"])
        run.notes = run.state.load(saved)
        return run


def counter():
    count = 0

    def add():
        nonlocal count
        count += 1
        return count

    return add


def bump(holder, key):
    holder[key] = holder[key] + 1
    return holder[key]


def step_inner(inner):
    (parameter,) = inner.param_groups[0]["params"]
    parameter.grad = torch.ones_like(parameter)
    inner.step()
    return parameter


def use_slots(slotted):
    slotted.count = getattr(slotted, "count", 0) + 1
    return slotted.count


def use_scheduler(scheduler):
    scheduler.optimizer.step()
    scheduler.step()
    return scheduler.get_last_lr()[0]


def views(run):
    flat = torch.zeros(6)
    return [flat[2:].view(2, 2).T, flat]


def cycle(run):
    loop = [0]
    loop.append((loop,))
    return loop


# How to make a piece of state, and a use of it that changes it and returns a figure that depends on all uses so far.
PIECES = {
    "by parameter": (lambda run: {run.weight: torch.zeros(2)}, lambda run, it: it[run.weight].add_(1)),
    "by id": (lambda run: {id(run.weight): 0}, lambda run, it: bump(it, id(run.weight))),
    "by address": (lambda run: {run.weight.data_ptr(): 0}, lambda run, it: bump(it, run.weight.data_ptr())),
    "by module": (lambda run: {(run.model[1], "in"): 0}, lambda run, it: bump(it, (run.model[1], "in"))),
    "defaultdict": (lambda run: collections.defaultdict(int), lambda run, it: bump(it, len(it) // 2)),
    "emptied": (lambda run: dict.fromkeys("abcdef"), lambda run, it: ord(it.popitem()[0])),
    "set": (lambda run: set(run.model.parameters()), lambda run, it: (it.add(len(it)), len(it), run.weight in it)[1:]),
    "history": (lambda run: collections.deque(maxlen=3), lambda run, it: it.append(sum(it) + 1) or sum(it)),
    "named tuple": (lambda run: Pair(torch.zeros(2), 1), lambda run, it: it.tensor.add_(it.count)),
    "dataclass": (lambda run: Record(torch.zeros(2)), lambda run, it: it.total.add_(it.add())),
    "slots": (lambda run: Slotted(), lambda run, it: use_slots(it)),
    "namespace": (lambda run: types.SimpleNamespace(n=np.float32(0.1)), lambda run, it: bump(vars(it), "n") / 3),
    "method": (lambda run: Record(torch.zeros(2)).add, lambda run, it: it()),
    "partial": (lambda run: functools.partial(bump, {"n": 0}), lambda run, it: it("n")),
    "cycle": (cycle, lambda run, it: bump(it[1][0], 0) + it[0]),
    "views": (views, lambda run, it: (it[0][0].add_(1), it[1])[1]),
    "bf16 scalar": (lambda run: torch.zeros((), dtype=torch.bfloat16), lambda run, it: it.add_(1)),
    "buffer": (lambda run: run.model.statistic[1:], lambda run, it: (it.add_(1), run.model.statistic)[1]),
    "weights": (lambda run: run.weight.data[0], lambda run, it: (it.add_(1), run.weight)[1]),
    "module": (lambda run: weakref.ref(run.model), lambda run, it: it().statistic.add_(1)),
    "copied module": (lambda run: copy.deepcopy(run.model), lambda run, it: it[0].bias.data.add_(1)),
    "array": (lambda run: np.zeros((2, 2)).T, lambda run, it: np.add(it, [1, 2], out=it)),
    "torch generator": (lambda run: torch.Generator().manual_seed(1), lambda run, it: torch.rand(2, generator=it)),
    "python generator": (lambda run: random.Random(1), lambda run, it: it.random()),
    "numpy generator": (lambda run: np.random.default_rng(1), lambda run, it: it.random()),
    "legacy generator": (lambda run: np.random.RandomState(1), lambda run, it: it.randn()),
    "optimizer": (lambda run: torch.optim.Adam([run.weight], 0.1), lambda run, it: step_inner(it)),
    "master weights": (lambda run: torch.optim.SGD([torch.ones(2)], momentum=0.9), lambda run, it: step_inner(it)),
    "scheduler": (lambda run: torch.optim.lr_scheduler.StepLR(run.optimizer, 3), lambda run, it: use_scheduler(it)),
    "closure": (lambda run: counter(), lambda run, it: it()),
    "class and global": (lambda run: None, lambda run, it: run.optimizer.tally()),
}
ONLY_GIVEN = {"closure", "scheduler"}


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, "given") for name in PIECES]
    + [(name, place) for name in PIECES if name not in ONLY_GIVEN for place in ("late", "own")],
)
def test_state_of_any_shape_goes_on_as_if_unbroken(name, place):
    make, use = PIECES[name]

    def build(run):
        if place == "given":
            run.optimizer.piece = make(run)

    def figures(run, count):
        holder = run.own if place == "own" else vars(run.optimizer)
        if "piece" not in holder:
            holder["piece"] = make(run)
        run.state.check()
        return [torch.as_tensor(use(run, holder["piece"])).tolist() for _ in range(count)]

    unbroken = figures(Run(build), 6)
    run, found = Run(build), []
    for _ in range(3):
        found += figures(run, 2)
        run = run.resumed(build)
        assert run.notes == []
    assert found == unbroken and unbroken[:2] != unbroken[2:4]


def test_what_was_shared_is_shared_and_what_others_hold_is_filled_in_place():
    def build(run):
        run.held = torch.zeros(2)
        run.optimizer.current = None
        run.optimizer.first = run.optimizer.second = run.held
        run.optimizer.state[run.weight]["statistic"] = run.model.statistic
        run.weight.notes = {"count": 0}

    run = Run(build)
    run.optimizer.current = run.held.add_(1)
    run.optimizer.second = torch.full((2,), 5.0)
    run.model.statistic += 2
    run.weight.notes["count"] = 3
    run.optimizer.phase = Phase.LATE
    run = run.resumed(build)
    assert run.optimizer.current is run.optimizer.first is run.held and run.held.tolist() == [1, 1]
    assert run.optimizer.state[run.weight]["statistic"] is run.model.statistic and run.model.statistic.sum() == 4
    assert (run.optimizer.second.tolist(), run.weight.notes, run.optimizer.phase) == ([5, 5], {"count": 3}, Phase.LATE)


def test_own_state_is_there_before_the_user_asks_for_it(device):
    run = Run(device=device)
    run.own["average"] = {parameter: parameter.detach() + 1 for parameter in run.model.parameters()}
    run.own["rest"] = {"best": (0.5, "step 3"), "on the host": [torch.ones(2)]}
    saved = run.saved()
    resumed = Run(device=device)
    resumed.state.load(saved)
    for node in saved["state"]["nodes"].values():
        if node["kind"] == "storage":
            node["content"].zero_()
    average = resumed.own.setdefault("average", None)
    assert list(map(id, average)) == list(map(id, resumed.model.parameters()))
    torch.testing.assert_close(list(average.values()), list(run.own["average"].values()), rtol=0, atol=0)
    assert resumed.own["rest"]["best"] == (0.5, "step 3")
    torch.testing.assert_close(resumed.own["rest"]["on the host"], [torch.ones(2)])


@pytest.mark.gpu
def test_saving_takes_no_gpu_memory():
    run = Run(device="cuda")
    run.own["transposed"] = torch.ones(512, 512, device="cuda").T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run.state.collect()
    assert torch.cuda.max_memory_allocated() == before


def with_options(beta):
    def build(run):
        run.optimizer.beta = beta
        run.optimizer.rate = torch.tensor(beta)
        run.optimizer.inner = [torch.optim.Adam([run.weight], betas=(beta, 0.9))]

    return build


def test_what_was_given_follows_the_resumed_run():
    run = Run(with_options(0.5))
    step_inner(run.optimizer.inner[0])
    run = run.resumed(with_options(0.25))
    (inner,) = run.optimizer.inner
    assert (run.optimizer.beta, run.optimizer.rate, inner.param_groups[0]["betas"]) == (0.25, 0.25, (0.25, 0.9))
    assert inner.state[run.weight]["step"] == 1 and run.notes == ["changed: Plain.beta from 0.5 to 0.25"]


def test_what_was_worked_out_from_other_initial_weights_is_kept():
    def build(run):
        run.optimizer.anchor = run.weight.detach().clone()
        run.optimizer.norm = run.weight.detach().norm()
        run.optimizer.state[run.weight]["radius"] = run.optimizer.norm.item()

    first = Run(build)
    run = first.resumed(build, seed=1)
    assert run.notes[0].startswith("kept: Plain.state[0.weight]['radius'] is ")
    run = run.resumed(build, seed=1)
    assert torch.equal(run.optimizer.anchor, first.optimizer.anchor)
    assert run.optimizer.state[run.weight]["radius"] == run.optimizer.norm == first.optimizer.norm


@pytest.mark.parametrize(
    "value",
    [
        itertools.count(),
        (n for n in range(3)),
        torch.eye(2).to_sparse(),
        {torch.ones(1)},
        np.array([None]),
        io.BytesIO(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_state_that_cannot_be_read_is_refused_at_the_start(value):
    run = Run(lambda run: setattr(run.optimizer, "inner", [types.SimpleNamespace(odd=value)]))
    with pytest.raises(Refusal, match=r"cannot save the run's state: Plain.inner\[0\].odd is a .*not_saved"):
        run.state.check()
    Run(lambda run: setattr(run.optimizer, "scratch", value)).state.check()


def test_state_that_cannot_be_made_again_is_refused_when_it_appears():
    class Local:
        pass

    array = np.zeros(4)
    for value in (counter(), Local(), torch.tanh, [array, array[1:]]):
        run = Run()
        run.state.check()
        run.own["odd"] = value
        with pytest.raises(Refusal, match=r"cannot save the run's state: run.state\['odd'\]"):
            run.state.collect()
    run = Run()
    run.optimizer.register_step_post_hook(bump)
    with pytest.raises(Refusal, match="Plain._optimizer_step_post_hooks"):
        run.state.check()


def test_a_checkpoint_cannot_name_a_librarys_function():
    run = Run()
    run.own["function"] = bump
    saved = run.saved()
    assert run.resumed().own["function"] is bump
    saved["state"]["nodes"]["run.state"]["items"]["[]", "function"] = ("named", "os", "getcwd")
    with pytest.raises(Refusal, match=r"run.state\['function'\] does not fit"):
        Run().state.load(saved)


@pytest.mark.parametrize("edited", [[torch.zeros(3)], [torch.zeros(2)] * 2, None, {}], ids=str)
def test_state_that_no_longer_fits_is_refused(edited):
    run = Run(lambda run: setattr(run.optimizer, "average", [torch.zeros(2)]))
    with pytest.raises(Refusal, match=r"the checkpoint's Plain.average.* does not fit"):
        run.resumed(lambda run: setattr(run.optimizer, "average", edited))
    assert run.resumed().notes == [
        "warning: the checkpoint's Plain.average is left out, as this run has no place for it"
    ]


def test_optimizers_are_matched_by_their_parameters():
    def start(*groups):
        model = nn.ParameterList([torch.ones(1), torch.ones(2), torch.ones(3)])
        optimizers = [torch.optim.Adam([model[index] for index in group]) for group in groups]
        return model, optimizers, OptimizerState(model, optimizers)

    _, optimizers, state = start([0], [1, 2])
    step_inner(optimizers[0])
    model, optimizers, swapped = start([1, 2], [0])
    swapped.load(state.collect())
    assert not optimizers[0].state and optimizers[1].state[model[0]]["step"] == 1
    with pytest.raises(Refusal, match="1 was trained by Adam and is now given to another Adam"):
        start([0, 1], [2])[2].load(state.collect())


def test_passes_that_are_not_training_leave_no_trace():
    def build(run):
        def record(module, inputs):
            seen["sum"] += inputs[0]
            seen["count"] = seen.get("count", 0) + 1

        run.optimizer.seen = seen = {"sum": torch.zeros(2)}
        run.model[0].register_forward_pre_hook(record)

    assert not Run().state.is_fed_by_passes()
    run = Run(build)
    assert run.state.is_fed_by_passes()
    with run.state.preserved():
        run.model(torch.ones(2))
        run.own["best"] = 1.0
    assert list(run.optimizer.seen) == ["sum"] and not run.optimizer.seen["sum"].any() and run.own == {"best": 1.0}


def test_format_1_is_restored_in_place_and_says_what_it_lacks():
    def build(run):
        with_options(0.5)(run)
        run.optimizer.state[run.weight]["statistic"] = run.model.statistic

    run = Run(build)
    names = [name for name, _ in run.model.named_parameters()]
    rest = {"kind": "Plain", "names": names, "state": {}, "keys": {}, "changed": [{"count": 7}, {"lr": 0.5}]}
    notes = run.state.load({"optimizer": {"0.weight": {"statistic": torch.ones(2)}}, "optimizer_rest": [rest]})
    assert run.optimizer.state[run.weight]["statistic"] is run.model.statistic and run.model.statistic.all()
    assert (run.optimizer.count, run.optimizer.param_groups[0]["lr"]) == (7, 0.5)
    assert notes == ["warning: the checkpoint is of format 1, which left out Plain.inner"]
