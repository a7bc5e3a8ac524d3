"""Teach a sentence encoder to find a customer's intent, with sentence-transformers' trainer.

    python examples/intents.py banking77

The data is a folder with train.csv and test.csv, whose columns are "text" and "category".
"""

import argparse
import csv
from pathlib import Path

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import samestep as ss
from samestep.sentence_transformers import SameStepSentenceTransformerTrainer


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [{"query": row["text"], "intent": row["category"].replace("_", " ")} for row in rows]


def make_evaluator(rows):
    """Each query ranks the names of all intents."""
    return InformationRetrievalEvaluator(
        queries={str(n): row["query"] for n, row in enumerate(rows)},
        corpus={row["intent"]: row["intent"] for row in rows},
        relevant_docs={str(n): {row["intent"]} for n, row in enumerate(rows)},
        write_csv=False,
    )


def scores(metrics):
    first, top_5 = metrics["eval_cosine_accuracy@1"], metrics["eval_cosine_accuracy@5"]
    return f"accuracy {first:.1%}, in the top 5 {top_5:.1%}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", default="runs/intents")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--batch-size", type=int, default=32, help="pairs in a step")
    parser.add_argument("--micro-batch", type=int, default=8, help="pairs at once")
    args = parser.parse_args(argv)

    model = SentenceTransformer(args.model, device=str(ss.device()))
    trainer = SameStepSentenceTransformerTrainer(
        model=model,
        args=SentenceTransformerTrainingArguments(
            args.out,
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=args.micro_batch,
            # Or a query's own intent would be among its negatives.
            batch_sampler="no_duplicates",
            logging_steps=10,
            save_strategy="no",
            use_cpu=ss.device().type == "cpu",
        ),
        train_dataset=Dataset.from_list(read(args.data / "train.csv")),
        loss=MultipleNegativesRankingLoss(model),
        evaluator=make_evaluator(read(args.data / "test.csv")),
        batch_size=args.batch_size,
        tail="drop",
    )
    before = scores(trainer.evaluate())
    trainer.train()
    after = scores(trainer.evaluate())
    trainer.save_model()

    if ss.is_main():
        print(f"before: {before}\nafter: {after}")


if __name__ == "__main__":
    main()
