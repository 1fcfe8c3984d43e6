"""Files from the Hugging Face hub, checked against the hub's hashes."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from speedrun.errors import Refusal

CURES = {
    401: "check HF_TOKEN, or unset it",
    403: "check HF_TOKEN and any proxy, or name a mirror in HF_ENDPOINT",
    404: "check HF_ENDPOINT",
    429: "wait a few minutes, or set HF_TOKEN for a higher limit",
}


def download(repository: str, name: str) -> str:
    """A model's file in the client's cache, which also serves it offline."""
    from huggingface_hub import hf_hub_download

    with _refusing(repository, name):
        path = Path(hf_hub_download(repository, name))
        if path.is_symlink():  # to a file that is named by its hash
            _check(path, path.readlink().name)
    return str(path)


def download_data(repository: str, path: Path) -> None:
    """A data set's file of this name. It appears only once it is whole and checked."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with _refusing(repository, path.name):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The hash is asked for first, so that nothing depends on the hub once the file has arrived.
        url = hf_hub_url(repository, path.name, repo_type="dataset")
        metadata = get_hf_file_metadata(url, retry_on_errors=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
            partial = Path(hf_hub_download(repository, path.name, repo_type="dataset", local_dir=folder))
            _check(partial, metadata.etag or "")
            partial.replace(path)


def _check(path: Path, etag: str) -> None:
    """The hub tags a large file with its SHA-256 and a small one with git's SHA-1. A mirror may have its own tags."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return
    for start in (b"", b"blob %d\0" % path.stat().st_size):
        with path.open("rb") as file:
            digest = hashlib.new("sha256" if len(etag) == 64 else "sha1", start)
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest() == etag:
            return
    for file_or_link in {path, path.resolve()}:
        file_or_link.unlink(missing_ok=True)
    raise ValueError("what arrived does not match the hub's hash, and was deleted")


@contextmanager
def _refusing(repository: str, name: str) -> Iterator[None]:
    """The client retries most failures. What it then raises depends on its version and on the kind of transfer."""
    client = logging.getLogger("huggingface_hub")
    level = client.level
    client.setLevel(logging.ERROR)  # or it prints two lines for each retry
    try:
        yield
    except Exception as error:
        cause, cure = str(error).rstrip(".") or type(error).__name__, "check the connection and the free disk space"
        for link in (error, error.__cause__):
            if status := getattr(getattr(link, "response", None), "status_code", None):
                cause, cure = f"the hub answered {status}", CURES.get(status, "wait for it to recover")
        raise Refusal(f"cannot download {name} of {repository}: {cause}; {cure}, then run the command again") from None
    finally:
        client.setLevel(level)
