"""Fine-tune a causal language model with TRL: on answers (SFT), or on pairs of them (DPO).

    python examples/trl_medquad.py sft medquad
    torchrun --nproc-per-node 2 examples/trl_medquad.py dpo medquad

The data is a folder with train.jsonl and test.jsonl, whose lines hold "question" and "answer".
For DPO, a question's own answer is chosen, and that of another question is rejected.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, SFTConfig

from samestep.trl import SameStepDPOTrainer, SameStepSFTTrainer


def read(path, method, every=1):
    with path.open(encoding="utf-8") as lines:
        pairs = [json.loads(line) for line in lines][::every]
    rows = []
    for index, pair in enumerate(pairs):
        own, other = (f" {each['answer']}" for each in (pair, pairs[index - len(pairs) // 2]))
        answers = {"completion": own} if method == "sft" else {"chosen": own, "rejected": other}
        rows.append({"prompt": f"Question: {pair['question']}\nAnswer:", **answers})
    return Dataset.from_list(rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=["sft", "dpo"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", default="runs/trl_medquad")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--batch-size", type=int, default=6, help="samples in a step")
    parser.add_argument("--micro-batch", type=int, default=2, help="samples at once")
    parser.add_argument("--max-tokens", type=int, default=48, help="where a sample is cut off")
    parser.add_argument("--test-every", type=int, default=16, help="use each nth held-out pair")
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    settings = {
        "output_dir": args.out,
        "max_steps": args.steps,
        "learning_rate": args.lr,
        "max_length": args.max_tokens,
        "per_device_train_batch_size": args.micro_batch,
        "per_device_eval_batch_size": args.micro_batch,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "gradient_checkpointing": False,
        "save_strategy": "no",
    }
    if args.method == "sft":
        kind, config = SameStepSFTTrainer, SFTConfig(**settings)
    else:  # One loss is a mean over pairs, and the other a mean over tokens.
        kind, config = SameStepDPOTrainer, DPOConfig(loss_type=["sigmoid", "sft"], **settings)
    trainer = kind(
        args.model,
        args=config,
        train_dataset=read(args.data / "train.jsonl", args.method),
        eval_dataset=read(args.data / "test.jsonl", args.method, args.test_every),
        batch_size=args.batch_size,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    for name in ("eval_loss", "eval_mean_token_accuracy", "eval_rewards/margins"):
        if name in after and trainer.is_world_process_zero():
            print(f"{name}: {before[name]:.4f} before, {after[name]:.4f} after")


if __name__ == "__main__":
    main()
