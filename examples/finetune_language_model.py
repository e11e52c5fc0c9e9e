"""Fine-tunes a Hugging Face causal language model on a text file, one passage to a line.

    pip install transformers
    safedist launch examples/finetune_language_model.py --nproc 2 -- book.txt --out runs/book

It also runs under plain `python`. The result is in `runs/book/pretrained`, for `from_pretrained`.
"""

import argparse
import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, get_linear_schedule_with_warmup

from safedist import SafedistError, SafeTrainer, TrainerConfig

PADDING = -100


class LanguageModelTrainer(SafeTrainer):
    def compute_loss(self, batch):
        # A mean over this rank's tokens. safedist weighs it by their number, which differs from rank to rank.
        return self.model(**batch).loss

    def eval_step(self, batch):
        logits = self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        self.metrics["perplexity"].update(logits[:, :-1], batch["labels"][:, 1:])


def read_passages(path, tokenizer, max_tokens):
    """Each line that is not blank as tokens, with long ones cut into several passages."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise SafedistError(f"cannot read {path}: {error}. Give a UTF-8 text file.") from None
    passages = []
    for line in lines:
        tokens = tokenizer(line + tokenizer.eos_token, verbose=False)["input_ids"]
        # Passages overlap by a token, since the first of each is only ever an input.
        for start in range(0, len(tokens) - 1, max_tokens - 1):
            passage = tokens[start : start + max_tokens]
            passages.append({"input_ids": passage, "labels": passage})
    if len(passages) < 2:
        raise SafedistError(f"{path} has too little text to train and validate on. Give at least two lines.")
    return passages


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"), help="a run found here is resumed")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="passages in a batch, over all processes")
    parser.add_argument("--accumulation-steps", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128, help="the longest passage")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--shard", choices=["none", "optimizer", "model"], default="none", help="to save memory")
    parser.add_argument("--split-check", choices=["cure", "error", "warn", "off"], default="cure")
    arguments = parser.parse_args(argv)
    if arguments.max_tokens < 2:
        parser.error("--max-tokens must be at least 2")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # from_pretrained leaves a model in eval mode, and the trainer keeps the mode that it is given.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.get_default_dtype()).train()

    passages = read_passages(arguments.text, tokenizer, arguments.max_tokens)
    held_out = max(len(passages) // 10, 1)
    # Each rank pads to its own longest passage. That is safe here, as the mask and the labels hide the padding.
    collate = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=PADDING)
    train_loader = DataLoader(passages[:-held_out], arguments.batch_size, shuffle=True, collate_fn=collate)
    val_loader = DataLoader(passages[-held_out:], arguments.batch_size, collate_fn=collate)

    config = TrainerConfig(
        max_epochs=arguments.epochs,
        accumulation_steps=arguments.accumulation_steps,
        max_grad_norm=1.0,
        precision=arguments.precision,
        split_check=arguments.split_check,
        shard=arguments.shard,
        output_dir=arguments.out,
    )
    steps = config.max_epochs * math.ceil(len(train_loader) / config.accumulation_steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    trainer = LanguageModelTrainer(
        model,
        optimizer,
        train_loader,
        config,
        scheduler=get_linear_schedule_with_warmup(optimizer, steps // 20, steps),
        val_loader=val_loader,
        metrics={"perplexity": Perplexity(ignore_index=PADDING)},
    )
    scores = trainer.fit(resume="auto")
    if trainer.rank == 0:
        # From the run's file, since the model itself may be spread over the ranks.
        weights = load_file(arguments.out / "model.safetensors")
        trained = type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=model.dtype)
        trained.generation_config = model.generation_config
        trained.save_pretrained(arguments.out / "pretrained")
        tokenizer.save_pretrained(arguments.out / "pretrained")
    return scores


if __name__ == "__main__":
    main()
