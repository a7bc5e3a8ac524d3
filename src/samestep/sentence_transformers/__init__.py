"""A drop-in for `SentenceTransformerTrainer` whose in-batch negatives span the whole step."""

from importlib.util import find_spec

for _name in ("sentence_transformers", "datasets", "accelerate"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"`samestep.sentence_transformers` needs {_name}. Install it with "
            '`pip install ".[sentence-transformers]"` in a clone of samestep.',
            name=_name,
        )

from samestep.sentence_transformers.trainer import SameStepSentenceTransformerTrainer  # noqa: E402

__all__ = ["SameStepSentenceTransformerTrainer"]
