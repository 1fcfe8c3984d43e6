"""Comparing runs. The expected intervals and quantiles are SciPy's (ttest_rel, ttest_ind and t.ppf)."""

import json
import math
import random

import pytest
from matplotlib.figure import Figure

from speedrun import compare, verdict
from speedrun.analysis import compare_figure
from speedrun.errors import Refusal

SPEEDRUN_LOG = """print0(f"step:{step}/{train_steps} val_loss:{val_loss:.5f} train_time:{training_time:.3f}s")
step:0/250 val_loss:10.82584 train_time:0.000s step_avg:0.01ms
step:125/250 val_loss:4.67375 train_time:18.352s step_avg:146.82ms
step:250/250 val_loss:4.10000 train_time:36.704s step_avg:146.82ms
"""
RECORD_LOG = """step:0/2 val_loss:10.8258 train_time:0ms step_avg:nanms
step:1/2 train_time:100ms step_avg:100.00ms
step:2/2 val_loss:9.0000 train_time:200ms step_avg:100.00ms
peak memory allocated: 30000 MiB reserved: 40000 MiB
"""
DENSE, DEFAULT, OTHER = [3.9230, 3.9271, 3.9324, 3.9308], [3.9274, 3.9274, 3.9311, 3.9305], [3.9101, 3.9188, 3.9012]


def lines(losses, steps=None):
    steps = steps or max(losses)
    return "".join(
        f"step:{at}/{steps} val_loss:{loss} train_time:{at / 10}s step_avg:1ms\n" for at, loss in losses.items()
    )


def start(folder, losses, code="pass", **changes):
    """Append one start to a run's folder, as the trainer does."""
    settings = {"steps": 300, "seed": 0, "val_tokens": 64, "muon_lr": 0.035, "out_dir": str(folder), "resume": False}
    settings |= changes
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log.txt").open("a") as log:
        log.write(f"{'=' * 20} train_gpt.py\n{code}\n{'=' * 20}\nsettings: {json.dumps(settings)}\n")
        log.write(
            lines(losses, settings["steps"]) + f"step:{max(losses)}/{settings['steps']} train_time:30s train_loss:4\n"
        )
    with (folder / "metrics.jsonl").open("a") as metrics:
        for step, loss in losses.items():
            print(json.dumps({"step": step, "val_loss": loss, "train_time_s": step / 10}), file=metrics)


def arm(folder, finals, first_seed=0, **changes):
    for seed, loss in enumerate(finals, first_seed):
        start(folder / f"seed{seed}", {0: 10.8, 150: loss + 0.4, changes.get("steps", 300): loss}, seed=seed, **changes)
    return folder


@pytest.fixture
def report(capsys, monkeypatch):
    """What the command prints, with single spaces. Drawing has its own test."""
    monkeypatch.setattr(compare_figure, "draw", lambda *_: None)

    def run(*arguments):
        compare.main(list(map(str, arguments)))
        return "\n".join(" ".join(line.split()) for line in capsys.readouterr().out.splitlines())

    return run


def test_comparing_folders_and_the_speedruns_logs(tmp_path, capsys):
    (tmp_path / "$ours^$").mkdir()
    rows = [{"step": 0, "val_loss": 10.8, "train_time_s": 0}, {"step": 1, "peak_mib": 10000, "train_time_s": 0.05}]
    rows += [{"step": 2, "peak_mib": 9000, "train_time_s": 0.1}, {"step": 2, "val_loss": 8.5, "train_time_s": 0.1}]
    (tmp_path / "$ours^$" / "metrics.jsonl").write_text(
        "".join(f"{json.dumps(row)}\n" for row in rows) + '{"step": 3, "tr'
    )
    (tmp_path / "record.txt").write_text(RECORD_LOG)
    (tmp_path / "simple.txt").write_text(SPEEDRUN_LOG, newline="\r\n")
    compare.compare([tmp_path / name for name in ("record.txt", "$ours^$", "simple.txt")], tmp_path / "a" / "b.png")
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:4]] == [
        "record.txt 2 9.00000 0.2 100.0 (1.00x) 30,000.0 (1.00x)",
        "$ours^$ 2 8.50000 0.1 50.0 (0.50x) 10,000.0 (0.33x)",
        "simple.txt 250 4.10000 36.7 146.8 (1.47x) -",
    ]
    assert (tmp_path / "a" / "b.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_not_a_run_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    for name, words in {
        "notes.txt": "holds no validation loss",
        "absent": "does not exist",
        ".": "metrics.jsonl",
    }.items():
        with pytest.raises(Refusal, match=words):
            compare.read_runs([tmp_path / name])


def test_intervals():
    quantiles = {1: 12.7062047362, 2: 4.3026527297, 7.3: 2.3450667365, 19: 2.0930240544, 5000: 1.9604385517}
    assert {freedom: verdict.critical_t(freedom) for freedom in quantiles} == pytest.approx(quantiles, abs=1e-9)
    paired, unpaired = verdict.paired_difference(DENSE, DEFAULT), verdict.unpaired_difference(DENSE, OTHER)
    assert (paired.low, paired.high) == pytest.approx((-0.0032112707, 0.0047612707), abs=1e-9)
    assert (unpaired.low, unpaired.high) == pytest.approx((-0.0369992346, 0.0004159013), abs=1e-9)
    for difference in (verdict.paired_difference, verdict.unpaired_difference):
        assert difference([1.0], [2.0]).half_width == math.inf and not difference([1.0], [2.0]).significant
        assert difference([1.0, 1.0], [1.0, 1.0]).half_width == 0 and not difference([1, 1], [1, 1]).significant


def test_curves_are_identical_only_if_every_validation_of_every_seed_is(tmp_path, report):
    dense = arm(tmp_path / "dense", DENSE, ffn_cache="dense")
    same = report(dense, arm(tmp_path / "same", DENSE, ffn_cache="bitsparse"))
    assert "The curves are identical" in same and "differs by" not in same
    assert "identical" not in report(dense, arm(tmp_path / "fewer", DENSE[:3], ffn_cache="bitsparse"))

    nearly = arm(tmp_path / "nearly", DENSE[:3], ffn_cache="bitsparse")
    start(nearly / "seed3", {0: 10.8, 150: DENSE[3] + 0.4000001, 300: DENSE[3]}, seed=3, ffn_cache="bitsparse")
    assert "Its loss differs by +0.00000" in report(dense, nearly)

    for cache in ("dense", "bitsparse"):
        start(tmp_path / "untrained" / cache, {0: 10.8}, ffn_cache=cache)
    assert "identical" not in report(tmp_path / "untrained")


def test_seeds_pair_by_number_and_not_by_place():
    base, other = list(enumerate(DENSE)), list(enumerate(OTHER))
    random.Random(0).shuffle(base)
    gap = verdict.difference(dict(base), dict(reversed(other)))
    assert (gap.pairs, gap.low, gap.high) == pytest.approx((3, -0.0475589303, 0.0126255970), abs=1e-9)
    assert verdict.difference(dict(enumerate(DENSE)), dict(enumerate(DEFAULT, 2))).pairs == 0


def test_the_tracks_rules_at_their_edges():
    assert verdict.reaches_target([3.276]) and not verdict.reaches_target([3.27601])
    assert verdict.reaches_target([3.277, 3.279] * 2) and not verdict.reaches_target([3.278] * 3)
    assert verdict.reaches_target([3.279] * 16) and not verdict.reaches_target([3.279] * 15)
    # (0.0003 + 0.0045 * 0.75) / sqrt(1/20 + 1/10)
    assert verdict.pairwise_score([3.2790] * 20, [3.2787] * 10, 75) == pytest.approx(0.0094888, abs=1e-7)


def test_a_verdict_on_each_group(report, tmp_path):
    arm(tmp_path / "dense", DENSE)
    arm(tmp_path / "edited", DEFAULT, code="step:9/9 val_loss:1.0 train_time:1s")
    arm(tmp_path / "lr", [loss - 0.01 for loss in DEFAULT], muon_lr=0.02)
    arm(tmp_path / "other", OTHER, first_seed=10, val_tokens=128)
    arm(tmp_path / "short", [loss + 0.01 for loss in DEFAULT], steps=200)
    groups, edited, lr, other, short = report(tmp_path, "--target", 4.33).split("\n\n")[1:6]
    assert groups.splitlines()[1:3] == [
        "dense 4 300 3.92833 0.00419 at step 300",
        "edited 4 300 3.92910 0.00198 at step 300",
    ]
    assert "lr 4 300 3.91910 0.00198 at step 150" in groups  # dense's 4.32833 there is too near for four runs
    assert edited.splitlines() == [
        "edited against dense:",
        "It has the source of train_gpt.py.",
        "Its loss differs by +0.00077 at step 300 (95% interval -0.00321 to +0.00476, paired over 4 seeds).",
        "These runs cannot tell the two apart, as the interval includes 0.",
        "By the track's pairwise rule neither wins: it scores -0.0011, and a win takes 0.004.",
    ]
    assert "It has muon_lr 0.02 (not 0.035)." in lr and "It is better" in lr and "it wins: it scores +0.0130" in lr
    assert "-0.03700 to +0.00042, unpaired" in other and "validation settings differ" in other
    assert "at step 200 against step 300" in short and "It is worse" in short and "it loses: it scores -0.0089" in short


def test_the_first_path_is_the_baseline_and_groups_can_be_chosen(report, tmp_path):
    a, b = arm(tmp_path / "a", DENSE), arm(tmp_path / "b", DEFAULT, muon_lr=0.02)
    assert "a against b:" in report(b, tmp_path) and "\nb 4 300" in report(b, tmp_path)
    out = report(tmp_path, "--group", "mixed", a / "seed0", b / "seed1")
    assert "\nmixed 2 300 3.92520" in out and "\na 3 300" in out and "b against mixed:" in out


def test_unfinished_repeated_and_diverged_runs_are_named(report, tmp_path):
    a = arm(tmp_path / "a", DENSE[:2])
    start(a / "again", {0: 10.8, 150: 4.3230, 300: 3.9250})
    start(a / "killed", {0: 10.8, 150: 4.3}, seed=7)
    start(tmp_path / "b", {0: 10.8, 150: 4.0}, muon_lr=1)
    arm(tmp_path / "c", [3.9, math.nan], muon_lr=2)
    out = report(tmp_path)
    assert "\na 2 300 3.92555" in out and "a repeats a seed" in out and "a/killed is left out" in out
    assert "b has not finished: it is at step 150 of 300" in out and "differs by -0.32505 at step 150." in out
    assert "\nc 2 300 nan" in out and "No verdict: a run's loss is not finite" in out


@pytest.mark.parametrize(
    "mark", ["diverged: the training loss is nan at step 151", 'facts: {"diverged_after_step": 150}']
)
def test_no_claim_is_made_from_the_seeds_that_did_not_diverge(report, tmp_path, mark):
    arm(tmp_path / "a", DENSE)
    lucky = arm(tmp_path / "b", [3.0, 3.1], muon_lr=1)
    start(lucky / "seed2", {0: 10.8, 150: 3.2}, seed=2, muon_lr=1)
    assert "does not count b/seed2" in report(tmp_path)
    with (lucky / "seed2/log.txt").open("a") as log:
        print(mark, file=log)
    for flags in ([], ["--last"]):
        out = report(tmp_path, *flags)
        assert "\nb 3 " in out and " nan - diverged\n" in out and "No verdict: b/seed2 diverged." in out
        assert "left out" not in out and "it wins" not in out


def test_a_loss_that_is_null_is_not_finite_and_voids_an_earlier_claim(report, tmp_path):
    start(tmp_path / "a", {0: 10.8, 150: 3.0})
    with (tmp_path / "a/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 300, "val_loss": null, "peak_mib": null}\n{"step": 300, "mine": 1.0}\n')
    assert "\na 1 300 nan - diverged" in report(tmp_path / "a")


def test_runs_that_end_on_the_clock_are_compared_by_their_last_loss(tmp_path, capsys):
    for name, finals in (("a", DENSE), ("b", OTHER)):
        first = "step:0 val_loss:10.8 train_time:0s\n" if name == "a" else ""
        for seed, loss in enumerate(finals):
            last = f"step:{900 + 7 * seed + 500 * (name == 'b')} val_loss:{loss} train_time:300s\n"
            (tmp_path / f"{name}{seed}.txt").write_text(f"lr = {name}\n{'=' * 100}\n{first}{last}")
    words = [*map(str, sorted(tmp_path.iterdir())), "--plot", str(tmp_path / "a.png"), "--target", "3.92"]
    compare.main(words)
    assert "pass --last" in capsys.readouterr().out
    compare.main([*words, "--last"])
    out = " ".join(capsys.readouterr().out.split())
    assert "4 900-921 3.92833 0.00419 no" in out and "3 1400-1414 3.91003 0.00880 at the end" in out
    assert "-0.01829 at each run's last validation (95% interval -0.03700 to +0.00042, unpaired)" in out
    assert "it scores +0.0239" in out and "left out" not in out  # 0.01829 / sqrt(1/4 + 1/3), and nothing for steps


def test_spaces_at_the_ends_of_lines_lose_nothing(tmp_path):
    start(tmp_path, {0: 10.8, 300: 4.0}, seed=5)
    before = compare.read_runs([tmp_path])
    log = tmp_path / "log.txt"
    log.write_text(log.read_text().replace("}\n", "} \t\n").replace("ms\n", "ms \n"))
    assert compare.read_runs([tmp_path]) == before and before[0].seed == 5


def test_every_trial_of_a_log_is_read(report, tmp_path):
    extra = " val_avg_loss:9.1 val_ema_loss:9.2 train_time"
    for name, code, finals in (("1", "lr = 1", DENSE[:3]), ("2", "lr = 1", DENSE[3:]), ("3", "lr = 2", OTHER)):
        trials = "".join(lines({0: 10.8, 300: loss}) for loss in finals).replace(" train_time", extra)
        (tmp_path / name).write_text(
            f"{code}\n{'=' * 100}\nstarted at {name}\n{'=' * 100}\n{trials}step:325/325 val_loss:3."
        )
    out = report(*sorted(tmp_path.iterdir()))
    assert "\n1 #2 300 3.92710" in out and "\n1 #1 and 3 more 4 300 3.92833 0.00419" in out
    assert "\n3 3 300 3.91003 0.00880" in out and "-0.03700 to +0.00042, unpaired" in out


@pytest.mark.parametrize("file", ["", "log.txt"])
def test_a_resumed_run_is_one_run(report, tmp_path, file):
    for seed, lr in enumerate([0.035, 0.035, 0.02]):
        start(tmp_path / f"seed{seed}", {0: 10.8, 150: 9.9}, seed=seed, muon_lr=1)  # killed before its first save
        start(tmp_path / f"seed{seed}", {0: 10.8, 150: 4.4}, seed=seed, muon_lr=lr, resume=True)
        start(tmp_path / f"seed{seed}", {150: 4.4, 300: DENSE[seed]}, seed=seed, resume=True)
    out = report(*(folder / file for folder in sorted(tmp_path.iterdir())))
    assert "#" not in out and " 2 300 3.92505" in out and "It has muon_lr 0.02 then 0.035 (not 0.035)." in out


def test_the_figure_keeps_its_room_with_many_long_names(tmp_path, monkeypatch):
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (savefig(*a, **k), figures.append(a[0])))
    for index in range(12):
        arm(tmp_path / ("long_name" * 20) / f"lr{index}", [3.27, 3.29], muon_lr=index)
    start(tmp_path / "short", {0: 10.8, 300: math.inf}, muon_lr=99)
    compare.main([str(tmp_path), "--plot", str(tmp_path / "a.png")])
    (figure,) = figures
    assert all(axes.get_position().width > 0.25 and axes.get_position().height > 0.2 for axes in figure.axes)
    legend = figure.legends[0]
    assert legend.get_window_extent().width < figure.bbox.width
    assert legend.get_texts()[10].get_text().endswith("long_name/lr10 (n = 2)")
    whole, zoom, timed = figure.axes[:3]
    band = whole.collections[0].get_paths()[0].vertices
    assert band[:, 1].min() == pytest.approx(3.28 - 0.02 / math.sqrt(2))
    assert list(zoom.lines[0].get_xdata()) == [150, 300] and list(timed.lines[0].get_xdata()) == [0, 15, 30]
    assert list(whole.lines[-1].get_ydata()) == [3.28, 3.28]
