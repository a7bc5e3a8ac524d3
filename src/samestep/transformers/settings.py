"""Refuses the settings and overrides of a trainer that would defeat its plan."""

import copy
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from transformers import (
    Seq2SeqTrainer,
    Trainer,
    TrainingArguments,
)

from samestep.data.source import dataset_size
from samestep.distributed.communicator import Communicator, current_communicator
from samestep.errors import InputError, warn
from samestep.transformers import compat

_REPLACED_METHODS = {
    "get_batch_samples": "Pass a custom denominator as `count`.",
    compat.COUNT_METHOD: "Pass a custom denominator as `count`.",
}


def refuse_overrides(kind: type, ours: type, known: Collection[type]) -> None:
    """A step is not a batch here, so these methods would be bypassed or be given none.

    `known` are the bases whose overrides the trainer has taken care of.
    """
    bases = kind.__mro__
    for base in bases:
        for name, fix in _REPLACED_METHODS.items():
            if name in vars(base) and base not in (*ours.__mro__, *known):
                raise InputError(
                    f"{base.__name__} overrides `{name}`, but SameStepTrainer runs the "
                    f"micro-batches itself, so that method would not see them. {fix}"
                )
    for base in bases[bases.index(ours) + 1 : bases.index(Trainer)]:
        for name in vars(base).keys() & {"evaluation_loop", "set_initial_training_values"}:
            if base in known:
                break
            raise InputError(
                f"{base.__name__} overrides `{name}`, but SameStepTrainer's own comes first, so "
                f"that method would never run. Derive {base.__name__} from SameStepTrainer."
            )


def taken_by_later_bases(kind: type, ours: type, given: Mapping[str, Any]) -> list[str]:
    """The given keywords that a trainer which samestep is mixed into has a meaning for."""
    later: Any = kind.__mro__[kind.__mro__.index(ours) + 1 :]
    theirs = {name for base in later for name in inspect.signature(base.__init__).parameters}
    return [name for name, value in given.items() if value is not None and name in theirs]


def refuse_unsupported(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    if args.gradient_accumulation_steps != 1:
        whole = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        raise InputError(
            f"`gradient_accumulation_steps` is {args.gradient_accumulation_steps}, but samestep "
            "cuts each step into micro-batches itself, so steps would be merged. Remove it; "
            f"`batch_size={whole}` gives steps of the size that these arguments describe."
        )
    if getattr(args, "predict_with_generate", False) and not isinstance(trainer, Seq2SeqTrainer):
        raise InputError(
            "`predict_with_generate` is read only by Seq2SeqTrainer, so predictions would be "
            "logits. Use `class Both(SameStepTrainer, Seq2SeqTrainer): pass` as the trainer."
        )
    parallelism = getattr(accelerator, "parallelism_config", None)
    other_reducers = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP of version 1": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "Tensor or context parallelism": parallelism and parallelism.non_data_parallel_size > 1,
        "XLA": args.device.type == "xla" or trainer.is_fsdp_xla_enabled,
        "DataParallel over several GPUs": args.n_gpu > 1,
    }
    for name, is_used in other_reducers.items():
        if is_used:
            raise InputError(
                f"{name} combines losses or gradients in its own way, which SameStepTrainer does "
                "not support. Start one process for each GPU with torchrun, or choose one GPU "
                "with CUDA_VISIBLE_DEVICES. To shard a model, use FSDP2."
            )
    optimizer = str(getattr(args.optim, "value", args.optim))
    if optimizer.endswith(("lomo", "layerwise")):
        raise InputError(
            f'`optim="{optimizer}"` updates the weights during each backward pass, so every '
            "micro-batch would be a step. Choose another optimizer."
        )


def without_accumulation(value: Any) -> Any:
    """A copy of `TrainingArguments` that leaves the cut to samestep. Anything else as it is."""
    if isinstance(value, TrainingArguments) and value.gradient_accumulation_steps != 1:
        value = copy.copy(value)
        value.gradient_accumulation_steps = 1
    return value


def warn_of_unused(args: Any) -> None:
    notes = []
    if args.ignore_data_skip:
        notes.append("`ignore_data_skip` is not used: a resume starts at its step at no cost")
    if not args.average_tokens_across_devices:
        notes.append("`average_tokens_across_devices=False` is not used: the mean spans the step")
    if args.accelerator_config.split_batches:
        notes.append("`split_batches` is not used: the per-device size limits a micro-batch")
    if args.batch_eval_metrics:
        notes.append("`batch_eval_metrics` gets its batches after all are gathered in host memory")
    if notes and args.process_index == 0:
        warn(f"SameStepTrainer: {'; '.join(notes)}.")


def joined_communicator(args: Any) -> Communicator:
    """The job's ranks, provided that Trainer knows of them all."""
    comm = current_communicator("SameStepTrainer")
    if comm.size != args.world_size:
        raise InputError(
            f"The job has {comm.size} processes, but `TrainingArguments` sees {args.world_size}, "
            "so each would log and save as if alone. On CPUs, pass `use_cpu=True` to it."
        )
    return comm


def batching_of(loader: Any) -> Any:
    """The loader's batch sampler, as it was before Accelerate shared it out."""
    dataset_size(loader.dataset)
    batching = loader.batch_sampler
    return batching.batch_sampler if type(batching).__name__ == "BatchSamplerShard" else batching


def sampler_name(batching: Any) -> str:
    return type(getattr(batching, "sampler", batching)).__name__


def has_custom_loss(trainer: Any) -> bool:
    return type(trainer).compute_loss is not Trainer.compute_loss


def has_custom_prediction(trainer: Any) -> bool:
    stock = (Trainer.prediction_step, Seq2SeqTrainer.prediction_step)
    return type(trainer).prediction_step not in stock


def refuse_other_losses(trainer: Any, count: Any) -> None:
    """`loss` takes the place of all these."""
    others = {
        "`count`": count is not None,
        "`compute_loss_func`": trainer.compute_loss_func is not None,
        "`label_smoothing_factor`": trainer.label_smoother is not None,
        "the class's `compute_loss`": has_custom_loss(trainer),
        "the class's `training_step`": type(trainer).training_step is not Trainer.training_step,
    }
    for name, is_used in others.items():
        if is_used:
            raise InputError(f"With `loss`, {name} would have no effect. Remove one of the two.")
