"""What wandb gets. Its own client runs offline, or against a stand-in for its server on loopback."""

import gzip
import json
import os
import shlex
import statistics
import struct
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import train_gpt
from benchmarks.edits import edited_text
from speedrun import ranks, snapshot
from speedrun.logs import wandb_run
from speedrun.state import checkpoints

import toy


class StandInWandb(BaseHTTPRequestHandler):
    """Takes runs and their rows, and gives an agent server.commands. From server.fails_from on, it answers 503."""

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).decode(errors="replace")
        server.down = server.down or server.fails_from in f"{self.path} {text}"
        answer = {}
        if self.path == "/graphql" and not server.down:
            answer = {"data": self.answer(**json.loads(text))}
        elif self.path.endswith("/file_stream") and not server.down:
            server.posts.append(json.loads(text))
            chunk = server.posts[-1].get("files", {}).get("wandb-history.jsonl", {})
            server.rows += map(json.loads, chunk.get("content", ()))
        content = json.dumps(answer).encode()
        self.send_response(503 if server.down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def answer(self, query, variables=None, **_):
        if "upsertBucket" in query:
            self.server.runs.append(variables)
            project = {"name": variables.get("project"), "entity": {"name": "me"}}
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": project}}}
        if "createRunFiles" in query:
            self.server.files += variables["files"]
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            return {"createRunFiles": {"files": [{"name": name, "uploadUrl": url} for name in variables["files"]]}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "1"}}}
        if "agentHeartbeat" in query:
            commands, self.server.commands = self.server.commands, []
            return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(commands)}}
        if "sweep(" in query:
            return {"project": {"sweep": {"config": json.dumps(self.server.sweep), "runs": {"edges": []}}}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me"}} if "viewer" in query else {"project": None}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    """A process that is given server.env talks to this server alone."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInWandb)
    server.socket.listen(256)  # the files of the code come all at once
    server.runs, server.rows, server.files, server.down, server.fails_from = [], [], [], False, "never fails"
    server.posts = []
    url = f"http://127.0.0.1:{server.server_port}"
    variables = {"BASE_URL": url, "API_KEY": "0" * 40, "ERROR_REPORTING": "false", "X_DISABLE_MACHINE_INFO": "true"}
    variables |= {"X_DISABLE_STATS": "true", "X_STATS_COREWEAVE_METADATA_BASE_URL": url}
    proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}
    server.env = toy.environment(HOME=str(tmp_path), **proxies, **{name.upper(): url for name, url in proxies.items()})
    server.env |= {f"WANDB_{name}": value for name, value in variables.items()}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def wandb_records(path):
    """A .wandb file is a LevelDB log: after its own header, records in fragments within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def losses(history):
    return [(row["step"], name, row[name]) for row in history for name in ("train_loss", "val_loss") if name in row]


def test_an_offline_sweep_has_one_group_two_arms_and_all_of_each_run(tmp_path, server):
    settings = toy.tiny_run(tmp_path, steps=2, wandb=True)
    words = [*toy.flags(settings), "--grid", "ffn_cache", "dense", "bitsparse", "--seeds", 0, 1]
    env = server.env | {"WANDB_MODE": "offline"}
    result = toy.finish(toy.start(sys.executable, toy.ROOT / "sweep.py", *words, env=env))
    assert result.returncode == 0 and "warning" not in result.stdout, result.stderr
    runs, source = [], snapshot.read(train_gpt.__file__)
    for name in (f"ffn_cache={cache}/seed{seed}" for cache in ("dense", "bitsparse") for seed in (0, 1)):
        folder = tmp_path / "run" / name
        (path,) = folder.glob("wandb/offline-run-*/*.wandb")
        assert f"wandb sync {shlex.quote(str(path.parent))}\n" in result.stdout
        records, (saved, _) = list(wandb_records(path)), checkpoints.newest(folder)
        runs.append(run := next(record.run for record in records if record.HasField("run")))
        assert (run.display_name, run.run_id) == (name, saved["wandb_id"])
        assert values(run.config.update).items() >= (saved["settings"] | {"arm": run.job_type}).items()
        assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]

        history = [values(record.history.item) for record in records if record.HasField("history")]
        rows = toy.rows({"out_dir": folder})
        assert losses(history) == losses(rows) and "nonzero/layer_0" in history[0]
        assert (history[1]["lr"], history[1]["grad_norm"]) == (0.035, rows[1]["grad_norm"])
        summary = values(item for record in records for item in record.summary.update)
        assert summary["final_val_loss"] == summary["best_val_loss"] == rows[-1]["val_loss"]
        assert summary["median_step_ms"] == pytest.approx(statistics.median(row["step_ms"] for row in rows[1:3]))
        assert summary["max_peak_mib"] == max(row["peak_mib"] for row in rows[1:3])
        assert {name: (path.parent / "files/code" / name).read_text() for name in source} == source
    assert {run.run_group for run in runs} == {"1x128-64"} and len({run.run_id for run in runs}) == 4
    assert runs[0].job_type == runs[1].job_type != runs[2].job_type == runs[3].job_type
    assert runs[0].job_type.startswith("dense steps=2 ") and not server.runs


def test_wandbs_own_agent_drives_the_trainer(tmp_path, server):
    settings = toy.tiny_run(tmp_path, steps=2)
    server.sweep = {"command": [sys.executable, "${program}", *toy.flags(settings), "${args}"]}
    chosen = {"muon_lr": {"value": 1e-05}, "lean": {"value": False}, "seed": {"value": 3}}
    server.commands = [{"type": "run", "run_id": "abc123", "program": train_gpt.__file__, "args": chosen}]
    agent = "from wandb import wandb_agent; wandb_agent.Agent.POLL_INTERVAL = 0.1; from wandb.cli.cli import cli; cli()"
    words = ["agent", "--count", 1, "me/theirs/sweep1"]
    result = toy.finish(toy.start(sys.executable, "-c", agent, *words, env=server.env, cwd=tmp_path))
    assert result.returncode == 0 and "Ignoring" not in result.stderr, result.stderr
    folder, run = tmp_path / "run/abc123", server.runs[0]
    assert (run["name"], run["sweep"], run["project"]) == ("abc123", "sweep1", "theirs")
    assert "muon_lr=1e-05" in run["jobType"] and checkpoints.newest(folder)[0]["wandb_id"] == "abc123"
    assert losses(server.rows) == toy.losses({"out_dir": folder}) and server.rows[1]["lr"] == 1e-05
    assert "code/train_gpt.py" in server.files and "warning" not in result.stdout


def test_a_stopped_run_asks_to_be_requeued_and_does_not_report_success(tmp_path, server):
    settings = toy.tiny_run(tmp_path, steps=10**5, repeat_data=True, wandb="online", **toy.UNTRACED)
    process = toy.start_training(settings, env=server.env)
    metrics = tmp_path / "run/metrics.jsonl"
    toy.wait_for(lambda: metrics.exists() and "train_loss" in metrics.read_text(), process)
    process.terminate()
    assert toy.finish(process).returncode == 143
    assert any(post.get("preempting") for post in server.posts)
    assert [post["exitcode"] for post in server.posts if post.get("complete")] == [1]


def test_a_run_ends_when_the_server_fails_on_the_way_and_the_printed_command_sends_it(tmp_path, server):
    server.fails_from = "createRunFiles"  # the first thing after the run is made
    settings = toy.tiny_run(tmp_path, steps=2, wandb="online", **toy.UNTRACED)
    result = toy.train(settings, env=server.env | {"WANDB_FINISH_TIMEOUT": "1.5"})
    assert server.runs and server.down and not server.rows

    server.down, server.fails_from = False, "never fails"
    command = shlex.split(result.stdout.splitlines()[-1].partition("send the rest with: ")[2])
    synced = toy.finish(toy.start(sys.executable, "-m", *command, env=server.env, cwd=tmp_path))
    assert losses(server.rows) == toy.losses(settings) and "code/train_gpt.py" in server.files, synced.stderr


@pytest.fixture
def mock(monkeypatch, tmp_path):
    """In place of the wandb module. It keeps its calls, and fails the one named by mock.failing."""
    mock = types.SimpleNamespace(calls=[], failing=None, summary={}, Settings=dict, dir=tmp_path)
    mock.settings = types.SimpleNamespace(disable_code=False, mode="online", sync_dir="")

    def method(name):
        def call(*_, **options):
            mock.calls.append((name, options))
            if name == mock.failing:
                raise RuntimeError("no\nservice")
            return mock

        return call

    vars(mock).update({name: method(name) for name in ("init", "define_metric", "save", "log", "finish")})
    monkeypatch.setitem(sys.modules, "wandb", mock)
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    return mock


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failing_wandb_does_not_end_the_run(tmp_path, mock, capsys, failing):
    mock.failing, settings = failing, toy.tiny_run(tmp_path, steps=1, wandb="online", **toy.UNTRACED)
    toy.train_here(settings)
    assert capsys.readouterr().out.count("wandb failed, and the run goes on without it: no service") == 1
    assert len(toy.losses(settings)) == 3 and mock.calls[-1][0] == ("init" if failing == "init" else "finish")


def test_a_resumed_run_is_the_same_wandb_run_and_sums_up_all_its_steps(tmp_path, mock):
    mock.settings.disable_code = True
    for steps, rate in ((1, 0.0), (2, 50.0)):
        settings = toy.tiny_run(tmp_path, steps=steps, head_lr=rate, val_every=0, wandb="online", resume=True)
        toy.train_here(settings)
    first, second = (options for name, options in mock.calls if name == "init")
    assert first["id"] == second["id"] and second["resume"] == "allow" and first["group"] == second["group"]
    assert 0 < second["settings"]["finish_timeout"] <= 45 and "save" not in dict(mock.calls)
    start, *_, last = toy.losses(settings, "val_loss")
    assert mock.summary["best_val_loss"] == start < last == mock.summary["final_val_loss"]


def test_a_figure_of_the_users_own_reaches_wandb_at_its_step(tmp_path, mock):
    mock.settings.disable_code = True
    rows = []
    mock.log = rows.append
    validate = "                run.validate()"
    script = tmp_path / "train_gpt.py"
    script.write_text(edited_text({validate: f"                run.log(mine=10 + step)\n{validate}"}))
    recipe = toy.imported(script)
    with ranks.joined(toy.CPU):
        recipe.train(recipe.Settings(**toy.tiny_run(tmp_path, steps=2, wandb="offline")), toy.CPU)
    assert [(row["step"], row["mine"]) for row in rows if "mine" in row] == [(0, 10), (2, 12)]


def test_an_arm_is_all_but_the_seed_and_fits_wandbs_limit(tmp_path, mock):
    def arm(code="", **changes):
        return wandb_run.arm_of(train_gpt.Settings(**changes), {"train_gpt.py": code})

    assert arm() == arm(seed=1, out_dir="b", wandb="online", save_every=1)
    assert arm(ffn_cache="dense", muon_lr=0.02).startswith("dense muon_lr=0.02 ")
    assert len({arm(), arm("# an edit"), arm(train_files="other"), arm(lean=False)}) == 4
    settings = vars(train_gpt.Settings(wandb="online", out_dir=str(tmp_path)))
    for number in range(2):
        wandb_run.WandbRun(settings, "id", "n" * 200, print, arm(init_from="long" * 20 + str(number)))
    first, second = (options for name, options in mock.calls if name == "init")
    assert first["job_type"] != second["job_type"] and (len(first["job_type"]), len(first["name"])) == (64, 128)
