"""`SameStepSFTTrainer`."""

import copy
from typing import Any

import numpy as np
from torch import Tensor, nn
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling, SFTTrainer

from samestep.data.streams.stream import is_stream
from samestep.errors import InputError
from samestep.transformers import packing
from samestep.trl import compat
from samestep.trl.base import TRLMixin, has_noise, lengths_in

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class SameStepSFTTrainer(TRLMixin, SFTTrainer):
    """TRL's `SFTTrainer`, with `SameStepTrainer`'s keywords."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        compat.require_names(self, compat.OF_SFT)
        self._count = self._count or self._targets
        args: Any = self.args
        if args.loss_type not in compat.SFT_LOSSES:
            raise InputError(
                f'`loss_type="{args.loss_type}"` of {compat.release()} is not known to be a mean '
                f"over tokens. Choose one of {sorted(compat.SFT_LOSSES)}."
            )
        collator: Any = self.data_collator
        if self.padding_free and self._noise == "sample" and self._needs_rows():
            # The loss is the same, but dropout cannot be keyed to the samples of one flat row.
            collator = self.data_collator = copy.copy(collator)
            collator.padding_free = False
        columns = getattr(self.train_dataset, "column_names", None) or ()
        if is_stream(self.train_dataset):
            columns = next(iter(self.train_dataset), ())  # type: ignore[arg-type]
        self._is_packed = "seq_lengths" in columns
        if self._limits.packed and self._is_packed:
            raise InputError(
                "TRL's `packing` has packed the dataset already, which changes the steps, and "
                "`packed=True` packs within each step. Keep one of the two."
            )
        is_flat = getattr(collator, "padding_free", False)
        has_bare_padding = args.pad_to_multiple_of if is_flat else self._is_packed
        if self.aux_loss_enabled and has_bare_padding and "padding" not in self._settings.accept:
            raise InputError(
                "With `packing` or `padding_free`, TRL counts padding in the routers' balance "
                "loss, and padding follows the layout. Turn both off; or set `padding_free=True` "
                "and `pad_to_multiple_of=None`, with no dropout; or `router_aux_loss_coef=0.0`."
            )
        self._recipe.note_made(self)

    def _lengths_of(self, dataset: Any) -> Any:
        if is_stream(dataset):
            return _length if "input_ids" in next(iter(dataset), ()) else None
        lengths = lengths_in(dataset, "input_ids")
        return None if lengths is None else np.maximum(lengths, 1)

    def _collate_of(self, loader: Any) -> Any:
        if (
            not self._limits.packed
            or type(self.data_collator) is not DataCollatorForLanguageModeling
        ):
            return super()._collate_of(loader)
        collator: Any = copy.copy(self.data_collator)
        collator.padding_free, collator.pad_to_multiple_of = False, None
        return packing.after(collator)

    def _targets(self, batch: Any) -> Tensor:
        labels: Tensor = batch.get("shift_labels", batch["labels"][..., 1:])
        model: Any = self.model
        config = getattr(model, "active_peft_config", None)
        has_prompt = getattr(config, "is_prompt_learning", False)
        if has_prompt and config.peft_type != "PREFIX_TUNING" and not model.training:  # type: ignore[union-attr]
            labels = batch["labels"]  # TRL then divides by all that the prompt lets it predict.
        return (labels != -100).sum()

    def _needs_rows(self) -> bool:
        model: Any = self.model
        config = model.config.get_text_config()
        if getattr(self.args, "packing", False) and not _PLAIN_LAYERS.issuperset(
            getattr(config, "layer_types", None) or ()
        ):
            return False  # Such layers tell packed samples apart only in a flat row.
        return has_noise(self)

    def _whole_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        before = compat.tokens_seen(self)
        loss = super()._whole_step(model, inputs, num_items_in_batch)
        lengths = self._running.feed.step(self.state.global_step + 1).samples.lengths
        if self._limits.packed:
            compat.set_tokens_seen(self, before + self._real_tokens())
        elif (self.padding_free or self._is_packed) and lengths is not None:
            # With no attention mask TRL counts padding too, so this is that of one whole batch.
            multiple = getattr(self.args, "pad_to_multiple_of", None) or 1
            rows, width = (1, lengths.sum()) if self.padding_free else (len(lengths), lengths.max())
            compat.set_tokens_seen(self, before + rows * -(-int(width) // multiple) * multiple)
        return loss


def _length(record: Any) -> int:
    return max(len(record["input_ids"]), 1)
