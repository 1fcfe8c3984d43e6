import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import toy


class StandInHub(BaseHTTPRequestHandler):
    """Serves server.files as the Hugging Face hub does, and stalls halfway through those in server.stalled."""

    def do_HEAD(self):
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        content = self.do_HEAD()
        self.server.downloads.append(self.path.rpartition("/")[2])
        if self.path in self.server.stalled:
            self.wfile.write(content[: len(content) // 2])
            self.wfile.flush()
            self.server.released.wait()
        else:
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def tiny_gpt2_files():
    """GPT-2's file formats, with the 256 bytes and a few merges."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    symbols = [chr(byte) for byte in printable] + [chr(256 + n) for n in range(256 - len(printable))]
    merges = ["Ġ t", "h e", "Ġt he", "i n", "Ċ Ċ", "Ġ Ġ", "Ã ©"]
    symbols += [merge.replace(" ", "") for merge in merges] + ["<|endoftext|>"]
    return {
        "/openai-community/gpt2/resolve/main/merges.txt": "\n".join(["#version: 0.2", *merges, ""]).encode(),
        "/openai-community/gpt2/resolve/main/vocab.json": json.dumps({s: n for n, s in enumerate(symbols)}).encode(),
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback. This process uses it, and so does any that is given hub.env."""
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    server.files, server.downloads, server.stalled, server.released = tiny_gpt2_files(), [], set(), threading.Event()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "TIKTOKEN_CACHE_DIR": "", "no_proxy": "127.0.0.1"}
    server.env = toy.environment(HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="0", **variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs train_gpt.py's main with these flags, and returns the one line with which it must fail."""

    def run(*flags):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["train_gpt.py", *map(str, flags)])
        monkeypatch.setattr("speedrun.ranks.own_device", lambda: toy.CPU)
        with pytest.raises(SystemExit) as exit:
            toy.train_gpt.main()
        assert exit.value.code == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        return line

    return run
