"""Continue a prompt with a trained model.

python sample.py runs/short --prompt "It was a dark and stormy night"
"""

import argparse
import codecs
import math
from collections.abc import Iterator
from typing import Any

import torch

import train_gpt
from speedrun.compiling import WITHOUT_LEAN
from speedrun.console import show
from speedrun.data.tokenizer import Vocabulary, vocabulary_for
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.state import checkpoints
from train_gpt import GPT, Settings


def load_model(source: str) -> tuple[GPT, Settings]:
    """A trained model in eval mode, as plain code and on a GPU if there is one, with the settings of its run."""
    weights, trained_with = checkpoints.read_weights(source, train_gpt.__file__)
    wanted: dict[str, Any] = trained_with | WITHOUT_LEAN | {"ffn_cache": "dense", "compile": False}
    chosen = {name: value for name, value in wanted.items() if name in Settings.__dataclass_fields__}
    if not chosen.keys() >= set(checkpoints.SIZES):
        checkpoints.require_embedding(weights, source)
        chosen = checkpoints.guess_sizes(weights) | chosen
    try:
        settings = Settings(**chosen)  # as trained, since an edited model may have settings of its own
    except Refusal as error:
        cause = str(error).partition(";")[0]  # its cure is a flag of the trainer's
        cure = "use the train_gpt.py that saved it" if trained_with else "give a checkpoint, which holds its settings"
        raise Refusal(f"the sizes or settings of {source} do not fit train_gpt.py: {cause}; {cure}") from None
    model = GPT(settings, arena=None)
    checkpoints.load_weights(model, weights, source)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), settings


@torch.no_grad()
def generate(model: GPT, ids: list[int], context: int, real_ids: int, options: argparse.Namespace) -> Iterator[int]:
    generator = torch.Generator().manual_seed(options.seed)
    for _ in range(options.tokens):
        window = torch.tensor([ids[-context:]], device=next(model.parameters()).device)
        logits = model.logits(model.trunk(window)[0, -1])[:real_ids].cpu().double()
        if not logits.isfinite().all():
            raise Refusal("the model's output is not finite; use an earlier checkpoint")
        best, candidates = logits.topk(1 if options.temperature == 0 else min(options.top_k or real_ids, real_ids))
        chances = ((best - best[0]) / (options.temperature or 1)).softmax(0)
        ids = [*ids, int(candidates[torch.multinomial(chances, 1, generator=generator)])]
        yield ids[-1]


def sample(options: argparse.Namespace) -> None:
    for name in ("tokens", "temperature", "top_k", "seed"):
        if not 0 <= getattr(options, name) < (math.inf if name == "temperature" else 2**63):
            raise Refusal(f"--{name} is {getattr(options, name)}; give a number from 0 up")
    model, settings = load_model(options.checkpoint)
    vocabulary: Vocabulary = vocabulary_for(settings.vocab_size)

    prompt = vocabulary.encode(options.prompt)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span tokens
    show(decoder.decode(vocabulary.decode(prompt)), end="")
    for token in generate(model, [vocabulary.separator, *prompt], settings.seq_len, vocabulary.size, options):
        if token == vocabulary.separator:
            break
        show(decoder.decode(vocabulary.decode([token])), end="")
    show(decoder.decode(b"", final=True))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("checkpoint", help="a run's folder, a checkpoint or a state dict")
    add("--prompt", default="", help="text to continue (default: start a new document)")
    add("--tokens", type=int, default=200, help="most tokens to add; the end of a document stops it (default: 200)")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token (default: 0.8)")
    add("--top_k", type=int, default=50, help="choose among this many tokens; 0 for all (default: 50)")
    add("--seed", type=int, default=0, help="default: 0")
    options = parser.parse_args(argv)
    with exit_on_refusal():
        sample(options)


if __name__ == "__main__":
    main()
