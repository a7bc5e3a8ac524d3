"""The settings under which each framework takes a plan's number of steps."""

from typing import Any, NamedTuple

from samestep.cli.experiment import EvenLayout, Experiment

Calls = dict[str, dict[str, Any]]

ORDER_CODE = [
    "order = [i for n in range(1, plan.steps + 1) for i in plan.samples(n)]",
    "dataset = torch.utils.data.Subset(dataset, order)",
]


class Recipe(NamedTuple):
    settings: Calls
    """Keywords by the class that takes them; `loop` is the user's own loop."""
    advice: str
    repeated_samples: int = 0
    """How many samples the framework's padding repeats in one pass over its dataset."""


def needs_plan_order(experiment: Experiment) -> bool:
    """No framework carries or drops whole steps, but each can read the plan's order once."""
    return experiment.tail != "flush" and experiment.leftover.samples > 0


def stock_recipes(experiment: Experiment, layout: EvenLayout) -> dict[str, Recipe]:
    processes, micro_batch, accumulation = layout
    size, shuffle, epochs = experiment.samples, experiment.shuffle, experiment.epochs
    if needs_plan_order(experiment):
        # Only a carried plan's last step can be short, and only its remainder matters below.
        size = size * epochs if experiment.tail == "carry" and epochs else 0
        shuffle, epochs = False, 1

    def duration(epochs_name: str, steps_name: str) -> dict[str, int]:
        return {epochs_name: epochs} if epochs else {steps_name: experiment.plan.steps}

    loader: Calls = {"DataLoader": {"batch_size": micro_batch, "shuffle": shuffle}}
    shared_loader, launcher, sampler_advice, epoch_advice = loader, {}, "", ""
    if processes > 1:
        shared_loader = {
            "DistributedSampler": {"shuffle": shuffle},
            "DataLoader": {"batch_size": micro_batch},
        }
        launcher = {"strategy": "ddp"}
        sampler_advice = "Pass the sampler to the DataLoader. "
        epoch_advice = "Call its set_epoch before each epoch. " if shuffle else ""
    # DistributedSampler pads to whole samples a rank; Accelerate, to whole micro-batches a rank.
    sampler_padding = -size % processes
    batch_padding = -size % (processes * micro_batch) if processes > 1 else 0

    lightning = {"devices": processes, **launcher, "accumulate_grad_batches": accumulation}
    accelerator = {
        "gradient_accumulation_steps": accumulation,
        "step_scheduler_with_optimizer": False,
    }
    arguments = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
        **duration("num_train_epochs", "max_steps"),
        **({} if shuffle else {"train_sampling_strategy": "sequential"}),
    }
    return {
        "pytorch": Recipe(
            {
                **shared_loader,
                "loop": {"accumulation": accumulation, **duration("epochs", "steps")},
            },
            f"{sampler_advice}{epoch_advice}Step the optimizer and the scheduler after every "
            "`accumulation` micro-batches, and after the loader's last.",
            sampler_padding,
        ),
        "lightning": Recipe(
            {**shared_loader, "Trainer": lightning | duration("max_epochs", "max_steps")},
            f'{sampler_advice}Give the scheduler "interval": "step".',
            sampler_padding,
        ),
        "accelerate": Recipe(
            {**loader, "Accelerator": accelerator, "loop": duration("epochs", "steps")},
            "Train inside accelerator.accumulate(model), and call scheduler.step() only when "
            "accelerator.sync_gradients is true.",
            batch_padding,
        ),
        "transformers": Recipe(
            {"TrainingArguments": arguments},
            "Trainer gives its own scheduler the total.",
            batch_padding,
        ),
    }


def samestep_recipes(
    experiment: Experiment, processes: int, micro_batch: int | None
) -> dict[str, Recipe]:
    """For steps that equal micro-batches cannot form: token budgets, ramps, mixtures and so on."""
    # Spelled out, because a token budget's count follows the order and an adapter has defaults.
    options: dict[str, Any] = experiment.options()
    options |= {"tail": experiment.tail, "shuffle": experiment.shuffle, "seed": experiment.seed}
    epochs, steps = options.pop("epochs", None), options.pop("steps", None)
    options |= {"micro_batch": micro_batch} if micro_batch else {}
    needs = "Also pass lengths=lengths. " if experiment.batch_tokens else ""
    needs += "Train on a ConcatDataset of the sources. " if experiment.mix else ""
    own_loop = Recipe(
        {"loop": {"steps": experiment.plan.steps}},
        "For step n, cut plan.samples(n)[rank::processes] into micro-batches, call "
        "samestep.backward(model, micro_batches, loss), and step the optimizer and the scheduler.",
    )
    trainer = {"devices": processes} | ({"max_epochs": epochs} if epochs else {"max_steps": steps})
    arguments = {"num_train_epochs": epochs} if epochs else {"max_steps": steps}
    return {
        "pytorch": own_loop,
        "lightning": Recipe(
            {"SameStepStrategy": options, "Trainer": trainer},
            f"{needs}Give the strategy to the Trainer.",
        ),
        "accelerate": own_loop._replace(
            advice=f"Prepare only the model and the optimizer. {own_loop.advice}"
        ),
        "transformers": Recipe(
            {"SameStepTrainer": options, "TrainingArguments": arguments},
            f"{needs}Use it in Trainer's place.",
        ),
    }
