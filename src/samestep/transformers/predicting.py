"""Trainer's evaluation loop on the engine: each sample once, and an exact loss."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import EvalPrediction
from transformers.trainer_pt_utils import find_batch_size, nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from samestep.data.batches import map_leaves, to_device
from samestep.data.pack import IGNORED
from samestep.data.prefetch import Workers
from samestep.data.source import Source, evaluation_request
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import Communicator
from samestep.engine.evaluation import Evaluation
from samestep.engine.layout import Limits, make_layout
from samestep.engine.packing import evaluates_alone
from samestep.errors import InputError
from samestep.integrations.plans import is_shuffled
from samestep.integrations.shards import require_data_parallel
from samestep.integrations.streams import held_loader
from samestep.losses.terms import Joint, Sum, Term
from samestep.losses.totals import on_host
from samestep.modules.wrappers import Modules
from samestep.transformers import compat, padding
from samestep.transformers.evaluation_audit import audit_loss
from samestep.transformers.gathering import Samples
from samestep.transformers.objective import Objective, reported_in
from samestep.transformers.settings import batching_of, joined_communicator, sampler_name


class Outputs(NamedTuple):
    """What is kept of one micro-batch, under `EvalPrediction`'s names."""

    predictions: Any
    label_ids: Any
    inputs: Any
    losses: Any


def evaluation_loop(
    trainer: Any,
    loader: Any,
    objective: Objective,
    group: int | None,
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
    give_up: Callable[[], None] | None,
    is_packed: bool,
    keys_by_sample: bool,
) -> EvalLoopOutput:
    """With `give_up`, a stop signal cuts the evaluation short, and that function ends it.

    A `Joint` combines each `group` of samples in turn, or else all of them.
    """
    args, comm, model = trainer.args, joined_communicator(trainer.args), ready_model(trainer)
    own: list[tuple[Outputs, padding.Extents]] = []
    modules, calls = Modules([model]), f"samestep: rank {comm.rank}'s calls"

    def predict(loaded: Any) -> dict[str, Term]:
        if give_up and comm.own_signal and not modules.in_lockstep:
            return {}
        batch, extents = (loaded, {}) if loss_only else loaded
        unchanged = map_leaves(batch, lambda leaf: leaf)  # A loss may pop the labels.
        terms, (loss, logits, labels) = objective.predict(model, batch, loss_only, ignore_keys)
        # Fillers repeat a batch to keep a sharded model's ranks in step, and come last.
        terms[calls] = Sum(torch.ones(1, device="cpu"))
        if not loss_only:
            outputs = _outputs(trainer, unchanged, loss, logits, labels)
            own.append((map_leaves(outputs, on_host), extents))
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )
        return terms

    def loss_of(batch: Any) -> dict[str, Any]:
        return objective.predict(model, batch, loss_only, ignore_keys)[0]

    with comm.together():
        if is_stream(loader.dataset):
            loader = _held(loader, comm)
        batching, size = batching_of(loader), len(loader.dataset)
        if is_shuffled(batching, size) is None:
            raise InputError(
                f"The evaluation loader's {sampler_name(batching)} would be dropped, because "
                "every sample is evaluated once. Remove it, and pass the samples as a dataset."
            )
        require_data_parallel(comm, modules)
        # A model gives one loss for a batch, so only a batch of one gives each sample's own.
        rows = 1 if "loss" in args.include_for_metrics and not loss_only else batching.batch_size
        plain, workers = Source(loader.dataset, loader.collate_fn), Workers.of(loader)
        request = partial(evaluation_request, args.seed, keys_by_sample=False)
        samples = Samples(plain, workers, request, size)
        if objective.is_custom and not loss_only and _takes_several_rows(trainer, samples):
            rows = 1  # The order of the rows would follow the cut.
        if evaluates_alone(plain, workers, modules, packed=is_packed):
            rows = 1
        layout = make_layout(comm, modules, Limits(rows), None)
        # Progress bars take its length.
        trainer.callback_handler.eval_dataloader = loader
        collate = partial(padding.collate_and_measure, loader.collate_fn)
        source = plain if loss_only else Source(loader.dataset, collate)
        settings = None, layout, args.seed, keys_by_sample, workers
        result: dict[str, Any] = {}
        if objective.own:
            is_joint = isinstance(objective.own, Joint)
            edges = [*range(0, size, group or size), size] if is_joint else None
            with objective.computing(may_gather=False):
                result |= Evaluation(comm, modules, plain, *settings).run(objective.own, edges)
        if not (objective.own and loss_only):
            with objective.computing(may_gather=True) as before:
                is_cut = size > 1 and (size > rows or comm.size > 1)
                if before and objective.audits_evaluation and is_cut and not objective.own:
                    audit_loss(trainer, comm, loss_of, modules, samples, rows, before)
                    objective.audits_evaluation = False
                result |= Evaluation(comm, modules, source, *settings).run(predict)
                if before and not (give_up and comm.agreed_signal):
                    objective.gathering.settle(
                        result,
                        before,
                        loss_of,
                        modules,
                        samples,
                    )
    if give_up:
        give_up()
    del own[int(result.get(calls, 0)) :]
    # With no lengths the ranks take consecutive stretches, so this is dataset order.
    batches = _unpadded(
        trainer, [each for r in comm.exchange("the predictions", own) for each in r]
    )
    whole = Outputs(*(_joined([b[n] for b in batches], args) for n in range(len(Outputs._fields))))
    metrics = denumpify_detensorize(_metrics(trainer, batches, whole))
    metrics |= {f"{prefix}_{name}": value for name, value in reported_in(result).items()}
    named = {n if n.startswith(f"{prefix}_") else f"{prefix}_{n}": v for n, v in metrics.items()}
    return EvalLoopOutput(whole.predictions, whole.label_ids, named, size)


def _held(loader: Any, comm: Communicator) -> Any:
    """Of the stream and the batch size as they were before Accelerate shared them out."""
    dataset, rows = loader.dataset, loader.batch_size or loader.batch_sampler.batch_size
    is_wrapped = type(dataset).__name__ == "IterableDatasetShard"
    return held_loader(loader, dataset.dataset if is_wrapped else dataset, rows, comm)


def _takes_several_rows(trainer: Any, samples: Samples) -> bool:
    """Whether a sample does, as a chosen and a rejected answer do."""
    batch = samples.load(np.zeros(1, dtype=np.int64))
    name = getattr(trainer.model, "main_input_name", "input_ids")
    return isinstance(batch, Mapping) and len(batch.get(name, ())) > 1


def ready_model(trainer: Any) -> Any:
    args, model = trainer.args, trainer.model
    if not compat.has_prepared_a_model(trainer.accelerator):
        model = trainer.accelerator.prepare_model(model, evaluation_mode=True)
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        model = model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
    if hasattr(trainer.optimizer, "eval"):
        trainer.optimizer.eval()  # A schedule-free optimizer swaps its averaged weights in.
    return model.eval()


def _outputs(trainer: Any, batch: Any, loss: Tensor | None, logits: Any, labels: Any) -> Outputs:
    wanted = trainer.args.include_for_metrics
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    inputs = losses = None
    if "inputs" in wanted:
        name = getattr(trainer.model, "main_input_name", "input_ids")
        inputs = batch if trainer.args.batch_eval_metrics else batch[name]
    if "loss" in wanted and loss is not None:
        losses = loss.repeat(find_batch_size(batch))
    return Outputs(logits, labels, inputs, losses)


def _unpadded(trainer: Any, gathered: list[tuple[Outputs, padding.Extents]]) -> list[Outputs]:
    """The micro-batches' outputs, with each row as it is on any cut."""
    if not gathered:
        return []
    predictions, labels, inputs, losses = zip(*(own for own, _ in gathered), strict=True)
    extents = [own for _, own in gathered]
    main, targets = getattr(trainer.model, "main_input_name", "input_ids"), trainer.label_names

    def along(nth: int, tensor: Tensor) -> list[str]:
        # A classifier's scores may be as many as its input's tokens by chance.
        if tensor.ndim == 2 and "start_positions" not in targets:
            return list(targets)
        return [main, *targets] if nth else [*targets, main]

    keys = list(inputs[0]) if trainer.args.batch_eval_metrics and inputs[0] else [main]
    columns = [
        list(predictions),
        padding.unpadded(labels, extents, lambda nth, _: targets[nth : nth + 1] or ["labels"]),
        padding.unpadded(inputs, extents, lambda nth, _: keys[nth : nth + 1]),
    ]
    if getattr(trainer.args, "predict_with_generate", False):
        columns[:2] = _generated(trainer, columns[0], columns[1], [e.get(main) for e in extents])
    else:
        columns[0] = padding.unpadded(predictions, extents, along)
    return list(map(Outputs, *columns, losses))


def _generated(trainer: Any, tokens: list[Any], labels: list[Any], prompts: list[Any]) -> Any:
    """Both at least `max_length` wide, as from Seq2SeqTrainer, and padded as the collator pads."""
    config, model = trainer.model.generation_config, trainer.model.config
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    names = ("pad_token_id", "eos_token_id")
    pads = (getattr(owner, name, None) for name in names for owner in (config, tokenizer, model))
    pad = next((each for each in pads if isinstance(each, int)), IGNORED)
    if all(map(_is_table, tokens)):
        prompts = [None] * len(prompts) if model.is_encoder_decoder else prompts
        alone = list(map(partial(padding.generated_alone, pad=pad), tokens, prompts))
        tokens = padding.widened(alone, config.max_length or 0, pad)
    if all(map(_is_table, labels)):
        fill = getattr(trainer.data_collator, "label_pad_token_id", IGNORED)
        labels = [own.masked_fill(own == IGNORED, fill) for own in labels]
        labels = padding.widened(labels, config.max_length or 0, fill)
    return tokens, labels


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _joined(pieces: list[Any], args: Any) -> Any:
    pieces = [piece for piece in pieces if piece is not None]
    if not pieces:
        return None
    if not args.eval_do_concat_batches:
        return nested_numpify(pieces)
    while len(pieces) > 1:  # In pairs, since one by one would copy quadratically.
        pairs = (pieces[2 * n : 2 * n + 2] for n in range(math.ceil(len(pieces) / 2)))
        pieces = [nested_concat(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return nested_numpify(pieces[0])


def _metrics(trainer: Any, batches: list[Outputs], whole: Outputs) -> Any:
    compute = trainer.compute_metrics
    if compute is None or whole.predictions is None or whole.label_ids is None:
        return {}
    if not trainer.args.batch_eval_metrics:
        return compute(EvalPrediction(**whole._asdict()))
    for nth, batch in enumerate(batches, 1):
        prediction = EvalPrediction(**to_device(batch._asdict(), trainer.args.device))
        metrics = compute(prediction, compute_result=nth == len(batches))
    return metrics or {}
