"""What a model's mean loss divides by."""

from collections.abc import Collection, Mapping
from inspect import signature, unwrap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto import modeling_auto as auto

from samestep.data.batches import tensors_in
from samestep.data.pack import IGNORED
from samestep.errors import InputError, warn
from samestep.integrations.counts import Count, CountCheck, Counted, counted, now_or_later
from samestep.losses.terms import Check

_TOKEN_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")
# Listed as causal language models, like the decoders of BART and its kin, but they do not shift.
_UNSHIFTED = ("trocr", "xlm", "xlnet")


class Counter:
    """The user's `count`, or else the one that suits the model."""

    def __init__(
        self,
        count: Count | None,
        model: Any,
        has_loss_function: bool,
        is_custom: bool,
        accept: Collection[str],
    ) -> None:
        """Label smoothing is a loss function too. `is_custom`: `compute_loss` is overridden."""
        self._count = count
        model = unwrapped(model)
        self._shifts = shifts_labels(model)
        self._counts_labels = self._shifts or has_loss_function or _averages_over_labels(model)
        self._is_doubtful = is_custom or not self._counts_labels
        # It may take the count from `**kwargs` only to drop it, so this stays a guess.
        self._counts_labels |= _mentions(model.forward, "num_items_in_batch")
        self._check = CountCheck(accept)
        self._is_settled = False

    def __call__(self, batch: Any) -> Counted:
        declared = self.declared(batch)
        return number_of_samples(batch) if declared is None else declared

    def declared(self, batch: Any) -> Counted | None:
        """The count, unless it is merely assumed to be the number of samples."""
        if self._count is not None:
            return counted(self._count, batch)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or not self._counts_labels:
            return None
        if self._shifts:
            labels = batch.get("shift_labels", labels[..., 1:])
        found: Tensor = (labels != IGNORED).sum()
        return float(found) if found.is_cpu else found

    def verify(
        self, loss: Tensor, count: Counted, labels: Tensor | None, *, is_cut: bool = True
    ) -> list[Check]:
        """Raise for a count that is seen to be wrong, and warn of a default that may be.

        Returns what is left to test once the device's numbers are read.
        """
        later = self._check(loss, count, is_cut=is_cut)
        is_settled = self._is_settled or self._check.is_sure or self._count
        if not is_settled and self._is_doubtful and isinstance(labels, Tensor):
            later += now_or_later(self._warn_if, (labels == IGNORED).any())
        return later

    def _warn_if(self, has_ignored: Tensor) -> None:
        if has_ignored and not self._is_settled:
            self._is_settled = True
            unit = "the labels that are not -100" if self._counts_labels else "samples"
            shift = "[:, 1:]" * self._shifts
            warn(
                f"With no `count`, the loss is taken to be a mean over {unit}; if it is not, it is "
                'weighted wrongly. Say which it is: `count=lambda batch: len(batch["labels"])` '
                f'for samples, or `(batch["labels"]{shift} != -100).sum()` for labels.'
            )


def unwrapped(model: Any) -> Any:
    """From `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def number_of_samples(batch: Any) -> int:
    """The default `count`: the first dimension that the batch's tensors have in common."""
    sizes = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    if len(sizes) != 1:
        raise InputError(
            f"The batch's tensors have first dimensions {sorted(sizes)}, so its number of samples "
            "is unclear. Pass `count`, a function of a batch that gives what the loss divides by."
        )
    return sizes.pop()


def as_divisor(count: Counted | None, device: torch.device) -> Tensor | None:
    """A count as `num_items_in_batch`. A micro-batch with no target is given no weight anyway."""
    if count is None:
        return None
    if isinstance(count, Tensor):
        return torch.where(count == 0, 1, count)
    if count.is_integer():
        return torch.full((), int(count) or 1, device=device)
    wide = torch.float64 if device.type == "cpu" else torch.float32  # Not all devices have it.
    return torch.full((), count, dtype=wide, device=device)


def input_tokens(trainer: Any, batch: Any) -> int:
    """A batch's tokens, as `include_num_input_tokens_seen` asks for them."""
    name = getattr(trainer.model, "main_input_name", "input_ids")
    if name not in batch:
        raise InputError(
            f'`include_num_input_tokens_seen` counts "{name}", which the batch lacks. '
            "Set the model's `main_input_name`."
        )
    if trainer.args.include_num_input_tokens_seen == "non_padding":
        if "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        if (padding := getattr(trainer.processing_class, "pad_token_id", None)) is not None:
            return int((batch[name] != padding).sum())
        warn("With no attention mask or pad token, `num_input_tokens_seen` includes padding.")
    return int(batch[name].numel())


def _mentions(function: Any, text: str) -> bool:
    code = getattr(unwrap(function), "__code__", None)
    return code is not None and text in code.co_consts


def _class_names(model: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(model).__mro__]


def shifts_labels(model: nn.Module) -> bool:
    config, names = getattr(model, "config", None), _class_names(model)
    family = getattr(config, "model_type", None)
    is_lone_decoder = any(name.endswith("ForCausalLM") for name in names) and (
        family in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        or family in auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    )
    if is_lone_decoder or family in _UNSHIFTED or getattr(config, "is_encoder_decoder", False):
        return False
    # Trainer asks only the first, and so miscounts GPT-2.
    return LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss or _is_causal(model)


def _is_causal(model: nn.Module) -> bool:
    return not set(_class_names(model)).isdisjoint(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def _averages_over_labels(model: nn.Module) -> bool:
    return (
        any(name.endswith(_TOKEN_HEADS) for name in _class_names(model))
        or _is_causal(model)
        or getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        or "num_items_in_batch" in signature(model.forward).parameters
    )
