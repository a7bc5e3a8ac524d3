"""Stops a cut step in which transformers would choose rotary frequencies by the micro-batch.

LongRoPE and dynamic scaling change them for all rows once one is longer than a threshold. The
audit's few samples are mostly too short to show it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from samestep.data.planned import PlannedStep
from samestep.data.step_input import StepInput
from samestep.engine.findings import PADDING
from samestep.errors import InputError
from samestep.modules.wrappers import Modules


class Rotary:
    """One for each engine."""

    def __init__(self) -> None:
        self._modules: Modules | None = None
        self._layers: list[Any] = []

    def is_in(self, modules: Modules) -> bool:
        if modules is not self._modules:
            self._modules = modules
            self._layers = [
                each
                for each in modules.all
                if vars(each).get("rope_type") in ("longrope", "dynamic") and "config" in vars(each)
            ]
        return bool(self._layers)

    @contextmanager
    def watching(self, step: StepInput) -> Iterator[None]:
        lengths = None
        if isinstance(step, PlannedStep):
            lengths = step.feed.step(step.number).samples.lengths
        with ExitStack() as undo:
            for layer in self._layers:
                config, is_long = layer.config, layer.rope_type == "longrope"
                most = config.max_position_embeddings
                if is_long:
                    most = config.rope_parameters.get("original_max_position_embeddings", most)
                # Otherwise every micro-batch gets the same frequencies.
                if lengths is None or lengths.min() <= (most if is_long else lengths.max() - 1):
                    check = torch.compiler.disable(partial(_check, step, most))
                    undo.enter_context(layer.register_forward_pre_hook(check, with_kwargs=True))
            yield


def _check(step: StepInput, most: int, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    positions = args[1] if len(args) > 1 else kwargs["position_ids"]
    # The width first, since the positions are on the device.
    if step.is_cut and positions.shape[-1] > most and int(positions.max()) >= most:
        raise InputError(
            f'The step is cut into micro-batches, but `rope_type="{layer.rope_type}"` changes the '
            f"rotary frequencies of a whole micro-batch once a sample has more than {most:,} "
            "tokens, so the run would depend on the layout. Keep samples within that, or make all "
            f'equally long and pass `lengths`. To put up with it, pass `accept=["{PADDING}"]`. No '
            "weight was changed."
        )
