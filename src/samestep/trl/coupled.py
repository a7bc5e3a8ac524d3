"""The DPO losses that couple a batch's pairs, as a `Joint` around TRL's own code.

`encode` lets TRL call the model, and keeps what that gives for each token. `combine` lets TRL
compute the loss and the metrics of the whole step, from a stand-in that gives the same again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

from samestep.errors import InputError
from samestep.losses.terms import Joint
from samestep.transformers.compat import replaced
from samestep.trl import compat

_MASKS = ("attention_mask", "completion_mask")


class _Called(BaseException):
    """With the model's output."""


def refuse_unsupported(trainer: Any, *, is_custom: bool) -> None:
    others = {
        "a `compute_loss` or `training_step` of your own": is_custom,
        "images or a `data_collator` of your own": type(trainer.data_collator)
        is not DataCollatorForPreference,
        "the routers' balance loss (`router_aux_loss_coef`)": trainer.aux_loss_enabled,
    }
    for name, is_used in others.items():
        if is_used:
            weighting = " with `use_weighting`" * trainer.use_weighting
            raise InputError(
                f"`loss_type={trainer.loss_types}`{weighting} couples the pairs of a step, and "
                f"cannot be made exact together with {name}. Remove one of the two."
            )


def joint_of(trainer: Any, longest: Callable[[], int]) -> Joint:
    """`longest` gives the most tokens in a row, to which all are padded."""
    names = (*compat.OUTPUTS, *[compat.WEIGHTING_OUTPUT] * trainer.use_weighting)

    def call_model(**inputs: Any) -> NoReturn:
        raise _Called(trainer.model_wrapped(**inputs))

    def encode(batch: Any) -> list[Tensor]:
        try:
            DPOTrainer.compute_loss(trainer, call_model, batch)
        except _Called as called:
            [outputs] = called.args
        if trainer.precompute_ref_logps:
            reference = [batch[name] for name in compat.REFERENCE_COLUMNS]
        else:
            reference = trainer.compute_ref_log_probs(trainer.ref_model or trainer.model, batch)
        width = batch["input_ids"].shape[1]
        # A tuned prompt adds tokens in front.
        rows = [getattr(outputs, name)[:, 1 - width :] for name in names]
        rows += [batch[name].to(torch.int8) for name in _MASKS]
        padded = (F.pad(each, (0, longest() - width)) for each in rows)
        return [*(torch.stack(each.chunk(2), 1) for each in padded), *reference]

    def combine(*rows: Tensor) -> Any:
        *per_token, attention, completion = (torch.cat(each.unbind(1)) for each in rows[:-2])
        outputs = SimpleNamespace(**dict(zip(names, per_token, strict=True)))
        batch = dict(zip(_MASKS, (attention.long(), completion.long()), strict=True))
        batch |= dict(zip(compat.REFERENCE_COLUMNS, rows[-2:], strict=True))
        batch["input_ids"] = torch.zeros_like(batch["attention_mask"])
        with ExitStack() as undo:
            undo.enter_context(replaced(trainer, "precompute_ref_logps", True))
            for name in ("gather", "gather_for_metrics"):
                undo.enter_context(replaced(trainer.accelerator, name, lambda own: own))
            return DPOTrainer.compute_loss(trainer, lambda **_: outputs, batch)

    return Joint(encode, combine)
