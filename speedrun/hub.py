"""One file from the Hugging Face hub."""

from typing import Any

from speedrun.errors import Refusal


def download(repository: str, name: str, **options: Any) -> str:
    """The file's local path. The client shows progress, and gives the file its name only once it is whole."""
    import httpx
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name, **options)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise Refusal(
            f"cannot download {name} of {repository}: {str(error).rstrip('.')}; "
            "check the connection and the free disk space, then run the command again"
        ) from None
