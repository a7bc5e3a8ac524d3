"""Checks that the loss of an evaluation is a mean over its `count`.

Training's audit does not reach it where no step is cut, or where `prediction_step` has a loss of
its own.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samestep.arguments import Integers
from samestep.distributed.communicator import Communicator
from samestep.engine.findings import WRONG_COUNT
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.totals import TermRecorder, Totals
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.transformers.gathering import Samples, is_precise, tried

_MOST_SAMPLES = 6
_TOLERANCE, _TOLERANCE_IN_LOW_PRECISION = 1e-3, 0.05


def audit_loss(
    trainer: Any,
    comm: Communicator,
    loss: Callable[[Any], Mapping[str, Any]],
    modules: Modules,
    samples: Samples,
    rows: int,
    before: Snapshot,
) -> None:
    """`rows` are those of a real batch. Every rank must call."""

    def value(*cut: Integers, seed: int = 0) -> float:
        recorder = TermRecorder()
        for positions in cut:
            terms = tried(loss, samples, positions, modules, seed)
            before.restore()
            recorder.add({"loss": terms["loss"]}, None)
        return Totals([recorder.read()]).terms["loss"].value

    few = np.arange(min(samples.size, max(rows, 2), _MOST_SAMPLES))
    tolerance = _TOLERANCE if is_precise(trainer, modules) else _TOLERANCE_IN_LOW_PRECISION
    whole = apart = math.nan
    try:
        # Noise that is not torch's cannot be held still.
        if len(few) > 1 and (first := value(few)) == value(few, seed=1):
            whole, apart = first, value(*few[:, None])
    except Exception:
        before.restore()  # These samples may not go together, or there is no loss.
    whole, apart = comm.exchange("the audit of an evaluation", (whole, apart))[0]
    if abs(whole - apart) > tolerance * max(abs(whole), 0.01):
        raise raised_on_all_ranks(
            InputError(
                f"The evaluation's loss on {len(few)} samples is {whole:.6g} when they are one "
                f"batch and {apart:.6g} one at a time, so it would depend on the layout. `count` "
                "must be what that loss divides by, and no sample may see another or its padding. "
                f'Return terms, or to put up with it, pass `accept=["{WRONG_COUNT}"]`.'
            )
        )
