"""Which pass a job starts with, and what does the work of each stage."""

import math

import torch

from samestep.distributed.communicator import Communicator
from samestep.engine.attempt import Attempt, Expectations, Stage
from samestep.engine.job import Job
from samestep.engine.joint import Encoding, SendingBack
from samestep.engine.loss_scale import LossScale, ScalerScale
from samestep.engine.passes import Counting, Declaring, Pass, Training
from samestep.losses.terms import Joint


def first_attempt(
    job: Job, expected: Expectations, scale: LossScale | ScalerScale | None, *, bitwise: bool
) -> Attempt:
    if isinstance(job.loss, Joint):
        stage = Stage.ENCODE
    elif job.counts is not None and not expected.has_products:
        stage = Stage.DECLARE
    else:
        counts = expected.several_denominators or expected.has_products
        stage = Stage.COUNT if counts else Stage.TRAIN
    return Attempt(
        stage,
        first_stage=stage,
        guess=expected.guess(job.step.size),
        loss_scale=scale.value if scale else None,
        lowest_scale=scale.lowest if scale else math.inf,
        is_float16=scale is not None or any(p.dtype == torch.float16 for p in job.parameters),
        # The bits must not depend on what earlier steps showed.
        guards_counts=expected.divides_by_zero and not bitwise,
    )


def pass_for(job: Job, attempt: Attempt, expected: Expectations, comm: Communicator) -> Pass:
    loss = job.loss
    if isinstance(loss, Joint):
        if attempt.stage is Stage.ENCODE:
            return Encoding(loss, comm, job.step.combine_key, job.modules.device)
        return SendingBack(loss, attempt.known, checks=not expected.encode_repeats)
    if attempt.stage is Stage.DECLARE and job.counts is not None:
        return Declaring(job.counts)
    return Counting(loss) if attempt.stage is Stage.COUNT else Training(loss, attempt)
