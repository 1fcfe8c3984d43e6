"""Fine-tunes the pretrained t5-small with and without `bitsparse.patch`, and compares losses and memory.

    python examples/finetune_t5.py [TEXT_FILE]

The task is to continue a passage. Without a file, the text is the Python language reference that ships with Python.
Needs transformers; the model (240 MB) is downloaded on first use.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

import bitsparse

INPUT_TOKENS, TARGET_TOKENS = 128, 64


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    kept_bytes: int = 0  # all that autograd kept for backward, weights aside, summed over the steps
    hidden_bytes: int = 0  # of which dense tensors of the feed-forward width


def load_batches(args: argparse.Namespace) -> torch.Tensor:
    """Token ids of shape (steps, batch size, input and target tokens)."""
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(args.model)(text, add_special_tokens=False, verbose=False).input_ids
    needed = args.steps * args.batch_size * (INPUT_TOKENS + TARGET_TOKENS)
    if len(ids) < needed:
        raise SystemExit(f"The text has {len(ids)} tokens and the run needs {needed}: lower --steps or --batch-size.")
    return torch.tensor(ids[:needed], device=args.device).view(args.steps, args.batch_size, -1)


def finetune(name: str, batches: torch.Tensor, dropout: float, patched: bool) -> Run:
    model = T5ForConditionalGeneration.from_pretrained(name, dropout_rate=dropout).to(batches.device).train()
    if patched:
        bitsparse.patch(model)  # The only line that your own loop needs.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(0)

    run = Run()
    counted: set[int] = set()

    def count(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted.add(storage.data_ptr())
            run.kept_bytes += storage.nbytes()
            if tensor.ndim > 1 and tensor.shape[-1] == model.config.d_ff:
                run.hidden_bytes += storage.nbytes()
        return tensor.detach()

    for batch in batches:
        counted = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = model(input_ids=batch[:, :INPUT_TOKENS], labels=batch[:, INPUT_TOKENS:].contiguous()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
    return run


def compare(name: str, batches: torch.Tensor, dropout: float) -> None:
    dense, packed = (finetune(name, batches, dropout, patched) for patched in (False, True))
    print(f"\nDropout {dropout}\n{'step':>4}  {'unpatched':>10}  {'patched':>10}")
    for step, (left, right) in enumerate(zip(dense.losses, packed.losses, strict=True)):
        print(f"{step:>4}  {left:>10.6f}  {right:>10.6f}")
    print(f"Largest loss difference: {max(abs(a - b) for a, b in zip(dense.losses, packed.losses, strict=True)):g}")

    # The patch touches nothing but the hidden tensors, so whatever the total lost, they lost.
    packed_hidden = dense.hidden_bytes - (dense.kept_bytes - packed.kept_bytes)
    for label, before, after in (
        ("Feed-forward hidden tensors", dense.hidden_bytes, packed_hidden),
        ("All that is kept for backward", dense.kept_bytes, packed.kept_bytes),
    ):
        per_step = 2**20 * len(batches)
        print(f"{label}: {before / per_step:.1f} -> {after / per_step:.1f} MiB a step, {before / after:.2f} x fewer")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="google-t5/t5-small", help="a T5 with ReLU blocks: hub name or folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    try:
        batches = load_batches(args)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot load {args.text or 'the text'} with the tokenizer of {args.model}: {error}")
    for dropout in 0.0, 0.1:
        compare(args.model, batches, dropout)


if __name__ == "__main__":
    main()
