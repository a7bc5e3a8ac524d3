"""Fine-tune a classifier with LoRA: keep the best two, stop early, test, and branch a cool-down.

    python examples/lora.py banking77 --directory runs/a
    python examples/lora.py banking77 --directory runs/b --resume-from runs/a/checkpoints/best
    samestep compare runs/a runs/b

The data is a folder with train.csv and test.csv, whose columns are "text" and "category".
"""

import argparse
import csv
import math
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import samestep as ss


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def make_model(args, classes):
    torch.manual_seed(args.seed)  # For the new head and the adapter.
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=classes)
    lora = LoraConfig(task_type="SEQ_CLS", r=args.rank, target_modules=["query", "value"])
    return get_peft_model(model, lora).to(ss.device()).train()


def train(args):
    rows, test = read(args.data / "train.csv"), read(args.data / "test.csv")
    random.Random(0).shuffle(rows)
    val, data = rows[: args.val_size], rows[args.val_size :][: args.train_size]
    classes = sorted({category for _, category in rows})
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), make_model(args, len(classes))

    def collate(samples):
        texts, labels = [text for text, _ in samples], [classes.index(c) for _, c in samples]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
        return inputs, torch.tensor(labels)

    def loss(batch):
        inputs, labels = batch
        logits = model(**inputs).logits
        return {
            "loss": ss.Mean(F.cross_entropy(logits, labels, reduction="none")),
            "accuracy": ss.Mean((logits.argmax(1) == labels).float()),
        }

    # A schedule counts from step 1, so a cool-down needs the step that it branches at.
    steps, decay = args.steps, 1
    if args.resume_from:
        steps, decay = ss.load_weights(model, args.resume_from).step + args.cool, args.cool
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / args.warm_up, 1, (steps - n) / decay)
    )
    learner = ss.Learner(model, optimizer, scheduler=scheduler, clip_norm=1.0)
    best = {"loss": math.inf, "step": 0}

    with ss.Run(
        ss.Plan(len(data), batch_size=args.batch_size, steps=steps, seed=args.seed),
        data,
        state={"net": learner, "best": best},
        micro_batch=args.micro_batch,
        collate=collate,
        directory=args.directory,
        resume_from=args.resume_from,
        config=args,
        keep=1,
    ) as run:
        run.log(val=run.evaluate(val, loss))
        for step in run:
            step.log(train=step.update(learner, loss))
            if step.every(args.val_every) or step.is_last:
                step.log(val=(scores := run.evaluate(val, loss)))
                step.save()
                step.save("best", by=scores["loss"], keep=2)
                if scores["loss"] < best["loss"]:
                    best.update(loss=scores["loss"], step=step.number)
                elif step.number - best["step"] >= args.patience and not args.resume_from:
                    step.finish()

    tested = ss.load_weights(model, args.directory, checkpoint="best").step
    run.log(test=(scores := run.evaluate(test, loss)), tested_step=tested)
    if ss.is_main():
        for saved in ss.checkpoints(args.directory):
            print(saved.path.name, "" if saved.value is None else f"val/loss {saved.value:.4f}")
        print(f"step {tested}: test loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.1%}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--directory", default="runs/lora")
    parser.add_argument("--resume-from", help="a checkpoint to branch a cool-down from")
    parser.add_argument("--cool", type=int, default=20, help="the cool-down's steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--warm-up", type=int, default=10)
    parser.add_argument("--steps", type=int, default=400, help="unless it stops early")
    parser.add_argument("--patience", type=int, default=20, help="steps with no better val/loss")
    parser.add_argument("--val-every", type=int, default=10)
    parser.add_argument("--train-size", type=int, default=385)
    parser.add_argument("--val-size", type=int, default=154)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-batch", type=int, default=16)
    train(parser.parse_args(argv))


if __name__ == "__main__":
    main()
