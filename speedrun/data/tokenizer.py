"""The two vocabularies: GPT-2's tokens, and bytes."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from speedrun.data.documents import Piece
from speedrun.data.hub import download
from speedrun.errors import Refusal
from speedrun.shards import TOKEN

if TYPE_CHECKING:
    from tiktoken import Encoding

REPOSITORY = "openai-community/gpt2"


class Vocabulary(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], bytes]
    size: int  # ids from here on only pad the model's matrices
    separator: int  # precedes every document

    def tokens(self, pieces: Iterable[Piece]) -> np.ndarray:
        ids: list[int] = []
        for piece in pieces:
            ids += [self.separator] * piece.starts_document + self.encode(piece.text)
        return np.array(ids, TOKEN)

    def count_bytes(self, counts: np.ndarray) -> int | None:
        """The size of a text, from how often it has each id. None if one of them is not of this vocabulary."""
        if counts[self.size :].any():
            return None
        used = (token for token in counts.nonzero()[0].tolist() if token != self.separator)
        return sum(int(counts[token]) * len(self.decode([token])) for token in used)


BYTES = Vocabulary(lambda text: list(text.encode(errors="replace")), bytes, 256, 0)


def gpt2_encoding() -> "Encoding":
    """From its files on the Hugging Face hub. tiktoken's own copy would need a second host."""
    from tiktoken import Encoding
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(download(REPOSITORY, "merges.txt"), download(REPOSITORY, "vocab.json"))
    return Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": len(ranks)})


def gpt2() -> Vocabulary:
    encoding = gpt2_encoding()
    return Vocabulary(encoding.encode_ordinary, encoding.decode_bytes, encoding.n_vocab, encoding.eot_token)


def vocabulary_for(vocab_size: int) -> Vocabulary:
    """A model with 256 ids reads bytes. Any other reads GPT-2 tokens."""
    vocabulary = BYTES if vocab_size <= BYTES.size else gpt2()
    if vocab_size < vocabulary.size:
        raise Refusal(f"the model has {vocab_size} ids, so it reads neither bytes nor GPT-2 tokens; use one that does")
    return vocabulary
