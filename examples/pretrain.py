"""Pre-trains a small language model on two streamed corpora: mixed, packed, and with a ramp.

    python examples/pretrain.py medquad ud_ewt
    torchrun --nproc-per-node 3 examples/pretrain.py medquad ud_ewt

Kill it at any time, and run it again on any number of processes. Each folder has train*.jsonl and
test*.jsonl; the lines of the first hold an "answer", and those of the second "words".
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import load_dataset
from torch import nn

import samestep as ss

CONTEXT, END = 128, 256


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, mask):
        parts = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(*parts, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bytes, self.places = nn.Embedding(END + 1, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, input_ids, position_ids):
        # A token sees the earlier ones of its own sample, which began where the position was 0.
        sample = (position_ids == 0).cumsum(1)
        mask = (sample[:, :, None] == sample[:, None, :]).tril()[:, None]
        x = self.bytes(input_ids) + self.places(position_ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def corpus(folder, split, column):
    def pieces(rows):
        texts = (row if isinstance(row, str) else " ".join(row) for row in rows)
        whole = ([*text.encode(), END] for text in texts)
        cut = [ids[n : n + CONTEXT] for ids in whole for n in range(0, len(ids), CONTEXT)]
        return {"input_ids": cut}

    files = sorted(map(str, folder.glob(f"{split}*.jsonl")))
    data = load_dataset("json", data_files=files, split="train", streaming=True)
    return data.select_columns(column).map(
        pieces, batched=True, batch_size=64, input_columns=column, remove_columns=column
    )


def length(record):
    return len(record["input_ids"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("answers", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--out", type=Path, default="runs/pretrain")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-tokens", type=int, default=4096, help="at the end of the ramp")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--bitwise", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)

    folders = {"answer": args.answers, "words": args.sentences}
    quarter = max(args.steps // 4, 1)
    plan = ss.Plan(
        [None, None],
        mix=[0.7, 0.3],
        batch_tokens={1: args.batch_tokens // 4, quarter + 1: args.batch_tokens},
        lengths=length,
        shuffle_buffer=2000,
        steps=args.steps,
    )
    torch.manual_seed(0)
    model = ByteModel(args.width).to(ss.device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, eps=1e-6)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, plan.steps)
    learner = ss.Learner(model, optimizer, scheduler=decay, clip_norm=1.0)

    def loss(batch):
        logits, targets = model(batch["input_ids"], batch["position_ids"]), batch["labels"][:, 1:]
        nll = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none")
        return ss.Mean(nll, where=targets.flatten() != -100)

    with ss.Run(
        plan,
        [corpus(folder, "train", column) for column, folder in folders.items()],
        state={"net": learner},
        collate=ss.pack,
        packed=True,
        micro_tokens=1024,
        bitwise=args.bitwise,
        directory=args.out,
        keep=2,
    ) as run:
        for step in run:
            step.log(train=step.update(learner, loss), tokens=plan.tokens_seen(step.number))
            if step.number % args.save_every == 0:
                step.save()
        for column, folder in folders.items():
            result = run.evaluate(corpus(folder, "test", column), loss, lengths=length)
            if ss.is_main():
                print(f"{folder.name}: {result['loss']:.4f} nats for each held-out byte")

    if ss.is_main():
        weights = b"".join(value.cpu().numpy().tobytes() for value in model.state_dict().values())
        print(f"weights' SHA-256: {hashlib.sha256(weights).hexdigest()}")
    return model


if __name__ == "__main__":
    main()
