"""The loss over an evaluation dataset, which must not follow the layout."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Subset

from samestep.data.prefetch import Workers
from samestep.data.source import Source
from samestep.engine.evaluation import Evaluation
from samestep.engine.layout import Limits, make_layout
from samestep.errors import InputError
from samestep.integrations.plans import is_shuffled
from samestep.losses.terms import Joint, functions_of
from samestep.modules.wrappers import Modules
from samestep.sentence_transformers import planning
from samestep.sentence_transformers.step_loss import StepLoss
from samestep.transformers import compat, settings
from samestep.transformers.predicting import ready_model


def losses_over(
    trainer: Any, loader: Any, keywords: Mapping[str, Any], *, keys_by_sample: bool
) -> dict[str, float]:
    """The loss and its components, as means over the samples. Every rank must call."""
    args, comm, dataset = trainer.args, settings.joined_communicator(trainer.args), loader.dataset
    model = ready_model(trainer)
    if isinstance(dataset, list) and not dataset:  # There is only an evaluator.
        return {}
    with comm.together():
        batching = settings.batching_of(loader)
        if is_shuffled(batching, len(dataset)) is None or len(planning.sources_of(dataset)) > 1:
            raise InputError(
                f"The evaluation loader's {settings.sampler_name(batching)} would be dropped, or "
                "its datasets mixed. Pass `evaluate` plain datasets, and no sampler of your own."
            )
        loss, modules = StepLoss.of(trainer, dataset, model), Modules([model])
        adds_up = "batch_tokens" in keywords
        lengths = planning.lengths_of(trainer, dataset, adds_up=adds_up, is_exact=adds_up)
        layout = make_layout(comm, modules, Limits(batching.batch_size), lengths)
        layout, edges = planning.within_mini_batches(trainer, layout, dataset, lengths), None
        if loss.is_joint:
            groups = planning.evaluation_groups(trainer, dataset, lengths, keywords)
            order, edges = np.concatenate(groups), [0, *accumulate(map(len, groups))]
            dataset = Subset(dataset, order.tolist())
            lengths = None if lengths is None else lengths[order]
        trainer.callback_handler.eval_dataloader = loader  # Progress bars take its length.
        source, workers = Source(dataset, loader.collate_fn), Workers.of(loader)
        evaluation = Evaluation(
            comm, modules, source, lengths, layout, args.seed, keys_by_sample, workers
        )
        result = evaluation.run(_with_progress(trainer, loss.for_engine), edges)
    components: dict[str, float] = {}
    samples = sum(rows for rows, _ in loss.components)
    for rows, parts in loss.components:
        for name, value in parts.items():
            components[name] = components.get(name, 0.0) + float(value) * rows / samples
    return components | {"loss": result["loss"]}


def _with_progress(trainer: Any, loss: Any) -> Any:
    function = functions_of(loss)[0] if isinstance(loss, Joint) else loss

    def evaluated(batch: Any) -> Any:
        returned = function(compat.prepared_inputs(trainer, batch))
        handler = trainer.callback_handler
        trainer.control = handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
        return returned

    return Joint(evaluated, functions_of(loss)[1]) if isinstance(loss, Joint) else evaluated
