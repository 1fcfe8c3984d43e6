from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from toy_experiments import SIZES, by_arm, measure, shards

from benchmarks import cases, gpt, memory, microbatch, step

CPU = torch.device("cpu")


@pytest.fixture
def toy(tmp_path):
    """Flags for a tiny model whose down projections are not zero, so that gradients reach every weight."""
    flags = SIZES | shards(tmp_path)
    weights = gpt.load_weights(gpt.Settings(**flags), "", CPU)
    for name, tensor in weights.items():
        if "proj.weight" in name:
            tensor.normal_(std=0.05)
    torch.save(weights, tmp_path / "weights.pt")
    return flags | {"init_from": str(tmp_path / "weights.pt"), "compile": False}


def test_step_trains_its_own_weights_and_measures_every_arm(toy, tmp_path):
    flags = toy | {"init_from": "", "train_steps": 1, "train_rows": 2, "rows": 4, "few_rows": 2, "repeats": 1}
    flags |= {"workers": 0, "cases": ["eighth_of_the_rows", "value_embeddings", "memory_cap"], "memory_cap_gb": 0}
    results = measure(step, tmp_path / "step", **flags)
    passes = by_arm(results, kind="pass")
    assert list(passes) == results["settings"]["arms"]
    for row in passes.values():
        assert row["mib_per_token"] == pytest.approx((row["peak_mib"] - row["few_rows_peak_mib"]) / 32)
        assert row["ratio"] == pytest.approx(row["ms"] / row["original_ms"])
    sparse = passes["lean_bitsparse"]
    assert sparse["arena_mib"] == 2 * sparse["few_rows_arena_mib"] == 0.25 * 64 * 512 * 2 / 2**20
    assert sparse["arena_miss_share"] > 0 and 0.4 < sparse["nonzero"] < 0.6 and sparse["kernel_path"] == "reference"
    assert [row["ms"] > 0 for row in by_arm(results, kind="optimizer").values()] == [True]
    assert 0 < by_arm(results, kind="floor")["original"]["ms"]
    edited, few = (by_arm(results, case=case) for case in ("value_embeddings", "eighth_of_the_rows"))
    assert edited["lean_bitsparse"]["ratio"] == pytest.approx(edited["lean_bitsparse"]["ms"] / edited["original"]["ms"])
    assert edited["lean_bitsparse"]["pieces"]["qkv"] == 1 and not any(edited["original"]["pieces"].values())
    assert len(few["lean_bitsparse"]["gradient_error_ratios"]) == 19
    assert by_arm(results, case="memory_cap")["lean_bitsparse_capped"]["choice"].startswith("microbatch: 32 rows")

    again = measure(step, tmp_path / "step", **flags | toy, only=["lean_dense", "eighth_of_the_rows"])
    kept = [row for row in again["rows"] if "measured_by" in row]
    assert len(again["rows"]) == len(results["rows"])
    assert all(row.pop("measured_by")["command"] == results["command"] and row in results["rows"] for row in kept)
    new = {row.get("case", row["arm"]) for row in again["rows"] if row not in kept}
    assert new == {"original", "lean_dense", "eighth_of_the_rows", "optimizer"}
    with pytest.raises(SystemExit, match="only names long_row, which is in neither"):
        measure(step, tmp_path / "step", **flags, only=["long_row"])


def test_an_edit_has_its_gradient_errors_against_the_edited_model_in_fp32(toy, monkeypatch):
    passes = cases._Passes(cases.Settings(**toy, rows=6, repeats=1), "z_loss")
    _, default = passes.measure(toy["init_from"])
    assert 0.5 < default["worst_gradient_error_ratio"] < 1.5

    original = passes.models["original"]
    original(*passes.batch).backward()
    exact = passes.exact_gradients()["proj.bias"]
    assert (original.proj.bias.grad - exact).norm() < 0.01 * exact.norm()

    monkeypatch.setitem(
        passes.models, "lean_bitsparse", gpt.build(passes.settings, "dense", original.state_dict(), CPU)
    )
    original.zero_grad()
    assert passes.gradient_errors()["worst_gradient_error_ratio"] > 3  # that model lacks the edit


def test_a_case_that_found_the_card_full_is_prepared_again_when_its_turn_comes(monkeypatch):
    passes = mock.Mock(side_effect=[torch.OutOfMemoryError(), mock.Mock(measure=lambda source: [source])])
    monkeypatch.setattr(cases, "_Passes", passes)
    monkeypatch.setattr(cases, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(cases.compiling, "work", lambda job, threads: job())
    with cases.started(cases.Settings(cases=("z_loss",))) as (_, measure_case):
        assert measure_case("z_loss", "weights") == ["weights"]
    assert passes.call_count == 2


def test_a_peak_counts_the_arms_own_arena_and_no_other(toy):
    settings = gpt.Settings(**toy)
    weights, batch = gpt.load_weights(settings, toy["init_from"], CPU), gpt.as_rows(gpt.text(settings, 32, CPU), 2, 16)
    model, other = (gpt.build(settings, "lean_bitsparse", weights, CPU) for _ in range(2))
    assert model.proj.weight.data_ptr() == other.proj.weight.data_ptr()

    def give_arena(arm, nbytes):
        gpt.set_arena(arm, nbytes)
        for _ in range(2):  # the second reset allocates the 24 bytes into which the host reads the counters
            gpt.one_pass(arm, batch)

    give_arena(model, 2**20)
    alone = gpt.memory_of_pass(model, batch)["peak_mib"]
    give_arena(other, 2**23)
    assert gpt.memory_of_pass(model, batch)["peak_mib"] == alone
    assert gpt.memory_of_pass(other, batch)["peak_mib"] == alone + 7


def test_memory_fits_slopes_and_records_an_arm_that_runs_out(toy, tmp_path, monkeypatch):
    def small_card(model, batch):
        if batch.size(2) > 16 and model.arena is None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return one_pass(model, batch)

    one_pass = gpt.one_pass
    monkeypatch.setattr(gpt, "one_pass", small_card)
    arms = ["dense", "bitsparse", "lean_bitsparse", "lean_bitsparse_signpacked"]
    results = measure(memory, tmp_path / "memory", **toy, arms=arms, rows=2, lengths=[8, 16, 32], repeats=1)
    longest, fits = by_arm(results, length=32), by_arm(results, kind="fit")
    assert longest["dense"]["out_of_memory"] and "ms" not in longest["dense"]
    assert all(longest[arm]["arena_miss_share"] == 0 < longest[arm]["ms"] for arm in arms[1:])
    assert longest["lean_bitsparse_signpacked"]["arena_mib"] < longest["lean_bitsparse"]["arena_mib"]
    peaks = [by_arm(results, length=length)["dense"]["peak_mib"] for length in (8, 16)]
    assert fits["dense"]["mib_per_token"] == pytest.approx((peaks[1] - peaks[0]) / 16)
    assert sorted(fits) == sorted(arms) and fits["bitsparse"]["paper_mib_per_token"] == 0.277


def test_only_arms_without_lean_are_compiled_ahead_and_each_for_every_shape():
    jobs = gpt.compile_jobs(gpt.Settings(), ["dense", "lean_dense"], [(4, 256), (2, 512)])
    whole = [job.args for job in jobs.values() if job.func is gpt.compile_trainer]
    assert [(run.lean, rows, run.seq_len) for run, rows in whole] == [(False, 4, 256), (False, 2, 512)]


def test_microbatch_trains_within_its_cap_and_checks_a_config(toy, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("microbatch_seqs = 4\nmemory_cap_gb = 0.001\n")
    flags = {"arms": ["lean_dense"], "caps_gib": [0.008], "probe_rows": [16, 24], "batch_rows": 8}
    results = measure(microbatch, tmp_path / "microbatch", **toy, **flags, check_config=str(config))
    found = by_arm(results, kind="largest")["lean_dense"]
    assert 0.9 * found["cap_mib"] < found["peak_mib"] <= found["cap_mib"] == 0.008 * 1024
    assert found["tokens_per_s"] == pytest.approx(1000 * 16 * found["rows"] / found["ms"])
    assert by_arm(results, kind="whole_batch")["lean_dense"]["tokens"] == 128
    checked = by_arm(results, kind="config")
    assert [(arm, row["rows"], row["out_of_memory"]) for arm, row in checked.items()] == [
        ("lean_dense", 4, True),
        ("lean_bitsparse", 4, True),
    ]

    flags |= {"arms": ["lean_dense", "lean_checkpoint"], "only": ["lean_checkpoint"]}
    again = measure(microbatch, tmp_path / "microbatch", **toy, **flags, check_config=str(config))
    kept = [row for row in again["rows"] if row.pop("measured_by", None)]
    assert kept == results["rows"]
    assert {row["arm"] for row in again["rows"] if row not in kept} == {"lean_checkpoint"}
    with pytest.raises(SystemExit, match="only names dense, which is not among the arms"):
        measure(microbatch, tmp_path / "microbatch", **toy, **flags | {"only": ["dense"]})


def test_the_search_goes_down_from_its_prediction_one_size_at_a_time():
    settings = microbatch.Settings()
    found = microbatch.largest(settings, lambda rows: {"ms": 1} if rows <= 250 else None, 280)
    assert (found["rows"], found["failed_rows"]) == (248, [272, 256])
    assert microbatch.largest(settings, lambda rows: None, 3)["failed_rows"] == [3, 2]
    assert microbatch.largest(settings, lambda rows: {"ms": 1}, -40)["out_of_memory"]
