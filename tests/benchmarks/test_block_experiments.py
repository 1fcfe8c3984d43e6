import pytest
import torch
from toy_experiments import by_arm, measure

from benchmarks import blocks, kernels, mlp, packers, plot
from benchmarks.projection import projected_ffn

EAGER = {"compile": False, "workers": 0, "repeats": 1}
SMALL_KERNELS = EAGER | {"rows": 64, "columns": 128, "blocks": [[128, 64, 128, 2], [64, 64, 128, 1]]}


def test_kernels_measures_every_packer_and_block(tmp_path):
    results = measure(kernels, tmp_path, **SMALL_KERNELS, densities=[0, 0.5], path_rows=[32])
    paths = plot.select(results["rows"], kind="path")
    assert [(row["rows"], row["chosen"], row["ms"] > 0) for row in paths] == [(32, True, True)] * 2
    packs = plot.select(results["rows"], kind="pack")
    assert {row["dtype"] for row in packs} == set(results["settings"]["dtypes"])
    for row in packs + plot.select(results["rows"], kind="unpack"):
        rate, copy_rate = (
            (row["dense_bytes"] + row["stored_bytes"]) / row["ms"],
            2 * row["dense_bytes"] / row["copy_ms"],
        )
        assert row["exact"] and row["share_of_copy"] == pytest.approx(rate / copy_rate)
    assert by_arm(results, kind="pack", dtype="float32", density=0)["bitsparse"]["stored_bytes"] == 2 * 516
    half = {
        arm: row["stored_bytes"] for arm, row in by_arm(results, kind="pack", dtype="bfloat16", density=0.5).items()
    }
    assert half["bitsparse_signpacked"] < half["bitsparse"] == pytest.approx(half["pytorch"], abs=40)
    assert half["bitsparse"] == pytest.approx(2 * 4612, rel=0.05) and half["csr"] > 2 * half["bitsparse"]

    for rows in (128, 64):
        arms = by_arm(results, kind="block", rows=rows)
        assert tuple(arms) == kernels.BLOCK_ARMS
        assert all(row["gradient_error"] < 0.02 and 0.15 < row["nonzero"] < 0.21 for row in arms.values())
        assert arms["bitsparse"]["arena_miss_share"] == 0 and arms["bitsparse_empty_arena"]["arena_miss_share"] == 1


def test_kernels_fails_when_unpacking_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(packers, "csr", lambda matrix: packers.Packer(lambda: None, lambda: -matrix, 1))
    with pytest.raises(RuntimeError, match="csr in bfloat16"):
        measure(kernels, tmp_path, **SMALL_KERNELS | {"blocks": []}, densities=[0.5], dtypes=[])
    assert not plot.read_results(tmp_path)["complete"]


def test_mlp_sweeps_every_arm_and_turns_the_dial(tmp_path):
    sizes = {"blocks": 2, "width": 64, "hidden": 256, "relu2_rows": [64, 128], "relu_rows": [64], "dial_rows": 128}
    results = measure(mlp, tmp_path, **EAGER, **sizes)
    for activation, rows in (("relu2", 64), ("relu2", 128), ("relu", 64)):
        arms = by_arm(results, kind="sweep", activation=activation, rows=rows)
        assert sorted(arms) == sorted(results["settings"]["arms"])
        assert all(row["ms"] > 0 < row["above_weights_mib"] for row in arms.values())
        assert all(row["arena_miss_share"] == 0 for arm, row in arms.items() if "bitsparse" in arm)
        assert arms["bitsparse_signpacked"]["gradient_error"] < 0.02 < arms["fp8_dense"]["gradient_error"]
        assert arms["fp8_bitsparse_signpacked"]["gradient_error_to_fp8_dense"] == 0
        assert arms["projection"]["gradient_error"] > 0.3
    misses = [row["arena_miss_share"] for row in plot.select(results["rows"], kind="dial", arm="bitsparse")]
    assert misses == sorted(set(misses), reverse=True) and (misses[0], misses[-1], len(misses)) == (1, 0, 5)


@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_the_projection_baseline_loses_only_what_its_projection_does(activation):
    torch.manual_seed(0)
    cpu = torch.device("cpu")
    x, weights = blocks.normal(8, 16, device=cpu).requires_grad_(), blocks.random_weights(16, 32, 0.5, cpu)
    outputs = projected_ffn(x, *weights, activation, torch.eye(32).bfloat16()), blocks.dense(x, *weights, activation)
    got, wanted = (torch.autograd.grad(y.square().sum(), [x, *weights[:2]]) for y in outputs)
    assert blocks.gradient_error(got, wanted) < 0.01


@pytest.mark.parametrize(
    ("experiment", "flags", "cause"),
    [
        (mlp, {"relu_rows": [100]}, "multiples of 16"),
        (mlp, {"arms": ["sparse"]}, "arms is"),
        (kernels, {"densities": [18]}, "from 0 to 1"),
        (kernels, {"blocks": [[64, 64, 64, 0]]}, "1 or 2 biases"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(tmp_path, experiment, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        measure(experiment, tmp_path / "record", **flags)
    assert not (tmp_path / "record").exists()
