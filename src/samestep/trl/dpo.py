"""`SameStepDPOTrainer`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import Tensor
from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

from samestep.data.source import Source
from samestep.engine.evaluation import Evaluation
from samestep.engine.layout import Limits, make_layout
from samestep.errors import CheckpointError, InputError
from samestep.integrations.counts import Count
from samestep.losses.balance import WithBalance, parts_in
from samestep.losses.terms import Collect, Loss, Mean, Term
from samestep.modules.wrappers import Modules
from samestep.transformers.compat import replaced
from samestep.transformers.settings import joined_communicator
from samestep.trl import compat, coupled
from samestep.trl.base import TRLMixin, has_noise, lengths_in
from samestep.trl.rows import by_length

_REFERENCE_FILE = "samestep_reference.safetensors"


class SameStepDPOTrainer(TRLMixin, DPOTrainer):
    """TRL's `DPOTrainer`, with `SameStepTrainer`'s keywords. A sample is a pair."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("packed"):
            raise InputError(
                "DPO's loss reads one row for each answer, so it cannot be `packed`. Remove that; "
                "pairs of similar length already share a micro-batch."
            )
        super().__init__(*arguments, **keywords)
        compat.require_names(self, compat.OF_DPO)
        kinds, self._longest = set(self.loss_types), 0
        known = {*compat.PAIR_LOSSES, *compat.SORTING_LOSSES, compat.TOKEN_LOSS}
        for kind in sorted(kinds - known):
            raise InputError(
                f'`loss_type="{kind}"` of {compat.release()} is not known to samestep, so it '
                f"cannot be weighted rightly. Choose from {sorted(known)}."
            )
        has_tokens = compat.TOKEN_LOSS in kinds
        # The weights' mean multiplies the tokens' mean.
        self._is_coupled = bool(
            kinds & compat.SORTING_LOSSES or (has_tokens and self.use_weighting)
        )
        self._has_two_means = has_tokens and len(kinds) > 1 and not self._is_coupled
        self._count = self._count or (_tokens if kinds == {compat.TOKEN_LOSS} else _pairs)
        if self._has_two_means:
            _refuse_inner_losses(type(self))
        if self._is_coupled:
            coupled.refuse_unsupported(self, is_custom=not self._has_our_loss)
        # Noise, a balance loss, shards and compiled graphs all need the same calls for any batch.
        needs_one_call = has_noise(self) or self.aux_loss_enabled or self.args.torch_compile
        needs_one_call = needs_one_call or self.is_fsdp_enabled or Modules([self.model]).has_shards  # type: ignore[list-item]
        is_stock = type(self.data_collator) is DataCollatorForPreference
        self._groups_rows = is_stock and not needs_one_call
        if self._moves_reference and self.is_fsdp_enabled:
            raise InputError(
                "`sync_ref_model` changes the reference model, whose shards would not be saved "
                "for a resume. Turn it off, or train without FSDP."
            )
        self._recipe.note_made(self)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL's. A sum of "sft" and other losses comes as two `Mean`s."""
        with ExitStack() as undo:
            multiple = getattr(self.args, "pad_to_multiple_of", None) or 1
            for each in (self.model, self.ref_model) if self._groups_rows else ():
                if each is not None:
                    grouped = partial(by_length, each.forward, multiple)
                    undo.enter_context(replaced(each, "forward", grouped))
            own = self._two_means if self._has_two_means else super().compute_loss
            return own(model, inputs, return_outputs, num_items_in_batch)

    def _two_means(self, model: Any, inputs: Any, return_outputs: bool, items: Any) -> Any:
        pairs, tokens = _pairs(inputs), _tokens(inputs)
        # With a vector for each weight, TRL's own sum keeps the two kinds apart.
        kinds, weights = self.loss_types, self.loss_weights
        table = [
            (0, w) if k == compat.TOKEN_LOSS else (w, 0)
            for k, w in zip(kinds, weights, strict=True)
        ]
        vectors = torch.tensor(table, dtype=torch.float32, device=self.args.device)
        with replaced(self, "loss_weights", vectors):
            returned = super().compute_loss(model, inputs, return_outputs, items)  # type: ignore[no-untyped-call]
        loss = returned[0] if return_outputs else returned
        both, balances = parts_in(loss)
        first = WithBalance.of(loss[0], both[0], balances) if balances else both[0]
        terms: Term = Mean.from_mean(first, pairs, name="pairs")
        terms += Mean.from_mean(both[1], tokens, name="tokens")
        return (terms, returned[1]) if return_outputs else terms

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_coupled:
            self._lengths_of(dataloader.dataset)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        model: Any = self.ref_model or self.model
        comm, modules = joined_communicator(self.args), Modules([model])
        if comm.size == 1 or getattr(dataset, "cache_files", True):
            with modules.modes_preserved():
                model.eval()  # Dropout would follow the layout.
                return super()._precompute_ref_logps(dataset, name, batch_size)

        # TRL passes them on in a file beside the dataset's, and this one has none.
        def scores(batch: Any) -> dict[str, Collect]:
            found = map(Collect, self.compute_ref_log_probs(model, batch))  # type: ignore[no-untyped-call]
            return dict(zip(compat.REFERENCE_COLUMNS, found, strict=True))

        source = Source(dataset, self.data_collator)
        layout = make_layout(comm, modules, Limits(batch_size), None)
        with comm.together():
            result = Evaluation(comm, modules, source, None, layout).run(scores)
        for column in compat.REFERENCE_COLUMNS:
            dataset = dataset.add_column(column, result[column].float().numpy())
        return dataset

    @property
    def _has_our_loss(self) -> bool:
        names = {"compute_loss", "training_step"}
        own = [kind for kind in type(self).__mro__ if vars(kind).keys() & names]
        return own[:2] == [SameStepDPOTrainer, DPOTrainer]

    @property
    def _moves_reference(self) -> bool:
        return bool(getattr(self.args, "sync_ref_model", False))

    def _lengths_of(self, dataset: Any) -> Any:
        """A pair takes two rows of its longer side."""
        columns = [lengths_in(dataset, f"{side}_ids") for side in ("prompt", "chosen", "rejected")]
        prompt, chosen, rejected = columns
        if prompt is None or chosen is None or rejected is None:
            return None
        longest = prompt + np.maximum(chosen, rejected)
        longest = longest.clip(1, getattr(self.args, "max_length", None))
        self._longest = max(self._longest, int(longest.max()))
        return 2 * longest

    def _make_plan(self, loader: Any) -> Any:
        if self._is_coupled and "lengths" in self._plan_keywords:
            self._lengths_of(loader.dataset)
        return super()._make_plan(loader)

    def _own_loss(self) -> Loss | None:
        return coupled.joint_of(self, lambda: self._longest) if self._is_coupled else None

    def _counts(self) -> Count | None:
        if self._has_two_means and self._has_our_loss:
            return lambda batch: {"pairs": _pairs(batch), "tokens": _tokens(batch)}
        return None

    def _evaluation_group(self) -> None:
        return None  # TRL would average the groups' metrics, whatever their sizes.

    def _save_more(self, folder: Path) -> None:
        super()._save_more(folder)
        if self._moves_reference and not self.args.save_only_model:
            save_model(self._reference, str(folder / _REFERENCE_FILE))

    def _load_more(self, folder: Path) -> None:
        super()._load_more(folder)
        if self._moves_reference:
            if not (folder / _REFERENCE_FILE).exists():
                raise CheckpointError(
                    f"{folder} does not hold the reference model, which `sync_ref_model` moves, so "
                    "it would start anew. Load that checkpoint's weights and start a new run."
                )
            load_model(self._reference, folder / _REFERENCE_FILE)

    @property
    def _reference(self) -> Any:
        return self.accelerator.unwrap_model(self.ref_model, keep_torch_compile=False)


def _refuse_inner_losses(kind: type) -> None:
    """They would get both means in one tensor, and what they add would go into each."""
    bases = kind.__mro__
    for place, base in enumerate(bases[: bases.index(DPOTrainer)]):
        is_inner = place > bases.index(SameStepDPOTrainer) and "compute_loss" in vars(base)
        if is_inner or compat.DPO_LOSS_METHOD in vars(base):
            raise InputError(
                f'{base.__name__} changes the loss before samestep takes "sft" and the other loss '
                "types apart. Override `compute_loss`, in a class that comes before "
                "SameStepDPOTrainer among the bases."
            )


def _pairs(batch: Any) -> int:
    return len(batch["input_ids"]) // 2


def _tokens(batch: Any) -> Tensor:
    """Those of the chosen completions, which come first."""
    mask: Tensor = batch["completion_mask"][: _pairs(batch), 1:]
    return mask.sum()
