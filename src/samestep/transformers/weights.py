"""Loads the weights that a model saves under other names than it has, such as its experts'.

`save_pretrained` gives them their names on the Hub. Trainer does not translate those back, and only
logs that it has left them out.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from samestep.errors import CheckpointError
from samestep.transformers import compat


@contextmanager
def loading_all(trainer: Any, folder: str) -> Iterator[None]:
    """Wraps one of Trainer's loads."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)

    def after_load(stock: Any, result: Any) -> None:
        if not (result.missing_keys and result.unexpected_keys):
            stock(result)
            return
        missing = result.missing_keys
        if isinstance(model, PreTrainedModel):
            kind: Any = type(model)
            saved, report = kind.from_pretrained(
                folder, config=model.config, dtype=model.dtype, output_loading_info=True
            )
            missing = sorted(report["missing_keys"])
            if not missing:
                model.load_state_dict(saved.state_dict())
                return
        raise CheckpointError(
            f"{folder} holds `{result.unexpected_keys[0]}`, which the model lacks, and not "
            f"`{missing[0]}`, which would keep its first values. Build the model as it was saved."
        )

    fix = "Build the model as it was saved, or load what fits and start a new run."
    has_adapter = any(hasattr(each, "peft_config") for each in model.modules())
    if Path(folder, ADAPTER_CONFIG_NAME).exists() and not has_adapter:
        raise CheckpointError(f"{folder} holds a PEFT adapter, but the model has none. {fix}")
    flags = [(each, each.requires_grad) for each in model.parameters()]
    try:
        with compat.after_each_load(trainer, after_load):
            yield
    except RuntimeError as error:
        if not (misfit := re.search(r"size mismatch for .*", str(error))):
            raise
        raise CheckpointError(
            f"The model has other shapes than {folder}, as with another LoRA rank or head: "
            f"{misfit[0]} {fix}"
        ) from error
    for parameter, flag in flags:  # PEFT unfreezes all of an adapter that it activates.
        parameter.requires_grad_(flag)
