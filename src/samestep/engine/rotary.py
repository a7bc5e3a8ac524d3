"""Stops where transformers would choose rotary frequencies by the micro-batch.

LongRoPE and dynamic scaling change them for all rows once one is longer than a threshold. The
audit's few samples are mostly too short to show it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from samestep.arguments import Integers
from samestep.data.planned import PlannedStep
from samestep.data.step_input import StepInput
from samestep.engine.findings import PADDING, how_to_accept
from samestep.errors import InputError
from samestep.modules.attributes import restore_tensor
from samestep.modules.wrappers import Modules


def watching_step(modules: Modules, step: StepInput) -> AbstractContextManager[None]:
    lengths = None
    if isinstance(step, PlannedStep):
        lengths = step.feed.step(step.number).samples.lengths
    fix = "Keep samples within that, or make all equally long and pass `lengths`."
    return _watching(modules, lengths, lambda _: step.is_cut, "The step", fix)


@contextmanager
def watching_evaluation(
    modules: Modules, lengths: Integers | None, is_cut: Callable[[], bool]
) -> Iterator[None]:
    """A sample that is alone gets its own frequencies, which is right on any layout."""
    fix = "Evaluate with `micro_batch=1`."
    with ExitStack() as undo:
        for layer in modules.scaled_rotary:
            # Dynamic scaling would keep those of the longest sample so far.
            buffers = {name: (b, b.clone()) for name, b in layer._buffers.items() if b is not None}
            forget = partial(_put_back, dict(vars(layer)), buffers)
            undo.enter_context(layer.register_forward_hook(torch.compiler.disable(forget)))
        with _watching(modules, lengths, lambda rows: rows > 1 and is_cut(), "The evaluation", fix):
            yield


def _put_back(attributes: dict[str, Any], buffers: dict[str, Any], layer: Any, *_: Any) -> None:
    vars(layer).update(attributes, training=layer.training)
    for name, (buffer, values) in buffers.items():
        layer._buffers[name] = buffer
        restore_tensor(buffer, values)


@contextmanager
def _watching(
    modules: Modules, lengths: Integers | None, matters: Callable[[int], bool], what: str, fix: str
) -> Iterator[None]:
    def check(most: int, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["x"]
        positions = args[1] if len(args) > 1 else kwargs["position_ids"]
        # The width first, since the positions are on the device.
        if positions.shape[-1] > most and matters(len(hidden)) and int(positions.max()) >= most:
            raise InputError(
                f'{what} is cut into micro-batches, but `rope_type="{layer.rope_type}"` changes '
                f"the rotary frequencies of a whole micro-batch once a sample has more than "
                f"{most:,} tokens, so the result would depend on the layout. {fix} "
                f"{how_to_accept(PADDING)} No weight was changed."
            )

    with ExitStack() as undo:
        for layer in modules.scaled_rotary:
            config, is_long = layer.config, layer.rope_type == "longrope"
            most = config.max_position_embeddings
            if is_long:
                most = config.rope_parameters.get("original_max_position_embeddings", most)
            # Otherwise every micro-batch gets the same frequencies.
            if lengths is None or lengths.min() <= (most if is_long else lengths.max() - 1):
                hook = torch.compiler.disable(partial(check, most))
                undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield
