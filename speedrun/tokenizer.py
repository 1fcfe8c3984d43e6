"""GPT-2's encoding, from its files on the Hugging Face hub. tiktoken's own copy would need a second host."""

from typing import TYPE_CHECKING

from speedrun.hub import download

if TYPE_CHECKING:
    from tiktoken import Encoding

REPOSITORY = "openai-community/gpt2"


def gpt2_encoding() -> "Encoding":
    from tiktoken import Encoding
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(download(REPOSITORY, "merges.txt"), download(REPOSITORY, "vocab.json"))
    return Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": len(ranks)})
