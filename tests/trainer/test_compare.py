"""Comparing runs."""

import json

import pytest

from speedrun import compare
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
