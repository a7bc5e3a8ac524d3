"""Which collator packs a trainer's samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers

from samestep.data.pack import pack
from samestep.errors import InputError
from samestep.transformers.counting import shifts_labels, unwrapped

_READ = ("input_ids", "labels", "attention_mask")
_MAKING_LABELS = (transformers.DataCollatorForLanguageModeling, transformers.DataCollatorForSeq2Seq)


def prepare(trainer: Any) -> None:
    """`pack` takes the place of a default collator."""
    collator, model = trainer.data_collator, unwrapped(trainer.model)
    is_default = type(collator) is transformers.DataCollatorWithPadding
    if is_default or collator is transformers.default_data_collator:
        trainer.data_collator = collator = pack
    is_ours = collator is pack or type(collator) in _MAKING_LABELS
    if is_ours and isinstance(model, transformers.PreTrainedModel) and not shifts_labels(model):
        raise InputError(
            f"Packing leaves out each sample's first label, which {type(model).__name__} trains "
            "on, since it is no causal language model that shifts its labels. Remove `packed`."
        )


def collate_of(trainer: Any, loader: Any) -> Any:
    makes_labels = type(trainer.data_collator) in _MAKING_LABELS
    return after(loader.collate_fn) if makes_labels else loader.collate_fn


def after(collator: Any) -> Callable[[list[Any]], dict[str, Any]]:
    """Packs the tokens and labels that `collator` makes of each sample alone."""
    return partial(_packed, collator)


def _packed(collator: Any, samples: list[Any]) -> dict[str, Any]:
    alone = (collator([sample]) for sample in samples)
    return pack([{name: each[name][0] for name in _READ if name in each} for each in alone])
