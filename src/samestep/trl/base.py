"""What both of TRL's trainers add to `SameStepTrainer`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
from datasets import Dataset
from torch import nn
from torch.utils.data import ChainDataset, ConcatDataset
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.sft_trainer import SFTTrainer

from samestep.arguments import Integers
from samestep.errors import InputError
from samestep.transformers.compat import replaced
from samestep.transformers.settings import without_accumulation
from samestep.transformers.trainer import SameStepTrainer
from samestep.trl import compat
from samestep.trl.rebuilding import Recipe, by_name, new_model
from samestep.trl.sources import Sources, Streams

_METRICS_FILE = "samestep_trl.json"
_ROWS_AT_ONCE = 10_000


class TRLMixin(SameStepTrainer):
    _files_of_sums = ("sft_trainer.py", "dpo_trainer.py")

    def __init__(self, *arguments: Any, model_init: Any = None, **keywords: Any) -> None:
        stock: Any = super(SameStepTrainer, self).__init__
        self._recipe = Recipe(by_name(stock, arguments, keywords))
        if model_init is not None and not arguments and keywords.get("model") is None:
            keywords["model"] = new_model(model_init, keywords.get("args"), None)
        for value in (*arguments, *keywords.values()):
            if getattr(value, "activation_offloading", False):
                raise InputError(
                    "`activation_offloading` expects a backward pass after every forward pass, "
                    "and samestep also makes forward passes alone. Turn it off, and lower "
                    "`micro_tokens` or use `gradient_checkpointing` to save memory."
                )
        if "loss" in keywords:
            raise InputError(
                f"{type(self).__name__} trains TRL's own loss, so it takes no `loss`. Override "
                "`compute_loss`, or use SameStepTrainer."
            )
        self._sources: Sources | Streams | None = None
        is_mixed = keywords.get("mix") is not None

        def for_trl(name: str | None, value: Any) -> Any:
            is_first = name in (None, "train_dataset") and self._sources is None
            if is_mixed and is_first and isinstance(value, ConcatDataset | ChainDataset):
                self._sources = (
                    Sources(value) if isinstance(value, ConcatDataset) else Streams(value)
                )
                return self._sources.joined
            return without_accumulation(value)

        positional = [for_trl(None, value) for value in arguments]
        super().__init__(*positional, **{name: for_trl(name, v) for name, v in keywords.items()})
        compat.require_names(self, compat.OF_BOTH)
        self.model_init = model_init

    @contextmanager
    def _starting_anew(self, trial: Any) -> Iterator[None]:
        if self.model_init is not None:
            kind: Any = next(each for each in type(self).__mro__ if TRLMixin in each.__bases__)
            self._recipe.make_again(self, kind.__init__, trial)
        with replaced(self, "model_init", None):
            yield

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if output_dir and _internal_call and self.args.should_save:
            self._save_more(Path(output_dir))

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super()._prepare_dataset  # type: ignore[misc]
        if self._sources is None or dataset is not self._sources.joined:
            return stock(dataset, *args, **kwargs)
        return self._sources.prepared(lambda part: stock(part, *args, **kwargs))

    def _source_sizes(self, dataset: Any) -> list[int]:
        if not isinstance(self._sources, Sources):
            return super()._source_sizes(dataset)
        if len(dataset) != sum(self._sources.sizes):
            raise InputError(
                f"The training data has {len(dataset):,} rows, but its sources had "
                f"{sum(self._sources.sizes):,}, so `mix` cannot tell them apart. Filter each "
                "source before making the trainer."
            )
        return self._sources.sizes

    def _init_training_state(
        self, max_steps: Any, per_epoch: Any, epochs: Any, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        if checkpoint is not None:
            self._load_more(Path(checkpoint))
        return super()._init_training_state(max_steps, per_epoch, epochs, checkpoint, trial)

    def _save_more(self, folder: Path) -> None:
        """What TRL leaves out of a checkpoint."""
        (folder / _METRICS_FILE).write_text(json.dumps(compat.unlogged(self)))

    def _load_more(self, folder: Path) -> None:
        if (folder / _METRICS_FILE).exists():
            compat.set_unlogged(self, json.loads((folder / _METRICS_FILE).read_text()))

    def _own_step(self) -> Callable[..., Any] | None:
        # Theirs only offloads activations.
        theirs = (SFTTrainer.training_step, DPOTrainer.training_step)
        is_theirs = getattr(self.training_step, "__func__", None) in theirs
        return None if is_theirs else super()._own_step()


def has_noise(trainer: Any) -> bool:
    """Whether the model draws dropout or the like as it trains."""
    model, names = trainer.model, ("attention_dropout", "router_jitter_noise")
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    rates += [getattr(model.config.get_text_config(), name, 0) for name in names]
    return any(rates) or bool(trainer.args.neftune_noise_alpha)


def lengths_in(dataset: Any, column: str) -> Integers | None:
    """Of a column of token lists, unless a transform makes the tokens."""
    is_stored = isinstance(dataset, Dataset) and dataset.format["type"] != "custom"
    if not is_stored or column not in dataset.column_names or not len(dataset):
        return None
    tables = dataset.with_format("arrow", columns=[column]).iter(_ROWS_AT_ONCE)
    found = [pyarrow.compute.list_value_length(table[column]).to_numpy() for table in tables]
    return np.concatenate(found).astype(np.int64)
