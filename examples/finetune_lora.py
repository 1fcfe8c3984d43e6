"""Fine-tunes a Nemotron-H or Nemotron 3 model with LoRA, Liger-Kernel's loss and norms, and `bitsparse.patch`.

    python examples/finetune_lora.py MODEL TEXT_FILE [--out FOLDER]

MODEL is a hub name or a folder. Needs transformers and peft, and on a GPU liger-kernel. Liger has no CPU kernels, so
there the model keeps its own loss and norms.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import bitsparse

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def with_lora(model: Any, rank: int, dropout: float) -> Any:
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules=PROJECTIONS)
    return peft.get_peft_model(model, config)


def use_liger_norms(model: Any) -> None:
    from liger_kernel.transformers import LigerRMSNorm

    for name, norm in list(model.named_modules()):
        if type(norm).__name__ == "NemotronHRMSNorm":
            fused = LigerRMSNorm(len(norm.weight), norm.variance_epsilon)
            fused.weight = norm.weight
            model.set_submodule(name, fused)


def liger_loss(model: Any, ids: Tensor) -> Tensor:
    """The next-token loss, without ever holding the logits of all tokens."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    states = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
    head = model.get_output_embeddings().weight
    return LigerFusedLinearCrossEntropyLoss()(head, states[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def own_loss(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def finetune(model: Any, batches: Tensor, args: argparse.Namespace) -> Any:
    if batches.is_cuda:
        use_liger_norms(model)
    loss_of = liger_loss if batches.is_cuda else own_loss
    model = with_lora(model, args.rank, args.dropout).train()
    bitsparse.patch(model)  # Before or after Liger and LoRA. Leave gradient checkpointing off: this replaces it.

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    for step, ids in enumerate(batches):
        loss = loss_of(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    bitsparse.report(model)
    return model


def main(argv: list[str] | None = None) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, help="a new folder for the adapter; without it nothing is saved")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=4096, help="of the one sequence of a step")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dropout", type=float, default=0.05)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if min(args.steps, args.rank, args.tokens - 1) < 1 or not 0 <= args.dropout < 1:
        parser.error("--steps and --rank must be at least 1, --tokens at least 2, and --dropout from 0 to below 1")
    if args.out and args.out.exists():
        parser.error(f"{args.out} exists: name a new folder")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        ids = tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot load {args.text} with the tokenizer of {args.model}: {error}")
    if len(ids) < (needed := args.steps * args.tokens):
        parser.error(f"the text has {len(ids)} tokens and the run needs {needed}: lower --steps or --tokens")

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    model = finetune(model, torch.tensor(ids[:needed], device=args.device).view(args.steps, 1, -1), args)
    if args.out:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
