"""What to do about each cause: in the script's own framework first, then with samestep."""

_COUNT = (
    "Sum the per-target losses, and divide by the number of targets in the whole update: read "
    "the window's batches first, "
)
_PER_RANK = "all_reduce their count, and multiply the loss by the process count."

_OWN: dict[str, dict[str, str]] = {
    "batch-size": {
        "torch": "Make processes x micro-batch x accumulation the same on every layout: divide by "
        "the process count once, and step after every `accumulation` micro-batches.",
        "accelerate": "A loader's batch size is per process unless split_batches=True. Set "
        "gradient_accumulation_steps once, and run every micro-batch inside accumulate().",
    },
    "data-coverage": {
        "torch": "Shard the data exactly once, with one shuffle for all ranks. DistributedSampler "
        "pads the shards and drop_last drops by micro-batch, so trim each epoch to a multiple of "
        "the global batch, or give the padding a weight of zero.",
        "accelerate": "Let prepare() do the only sharding, with no DistributedSampler. It pads "
        "the last batches, so trim the dataset to a multiple of the global batch.",
    },
    "stale-shuffle": {
        "torch": "Call sampler.set_epoch(epoch) before each epoch, or put the epoch into the "
        "shuffle's seed. itertools.cycle replays the batches of the first epoch.",
    },
    "mean-of-means": {
        "torch": _COUNT + _PER_RANK,
        "fabric": _COUNT + _PER_RANK,
        "accelerate": _COUNT + "accelerator.reduce their count, and multiply the loss by "
        "gradient_accumulation_steps x num_processes, which Accelerate divides by.",
        "lightning": "Return the summed loss and keep a running count of targets. In "
        "on_before_optimizer_step, all_reduce the count and multiply each .grad by "
        "accumulate_grad_batches x world_size / count.",
        "trainer": "Give Trainer a compute_loss_func that sums the losses and divides by "
        "num_items_in_batch. For class weights, override get_batch_samples to count them.",
    },
    "loss-scale": {
        "torch": "Divide every term of a mean loss by the accumulation count exactly once. DDP "
        "averages over the ranks; a manual all_reduce sums.",
        "accelerate": "accelerator.backward divides by gradient_accumulation_steps and DDP "
        "averages over the ranks, so pass it a plain mean.",
        "lightning": "Lightning divides by accumulate_grad_batches and DDP averages over the "
        "ranks, so return a plain mean. Under manual optimization, divide once yourself.",
        "trainer": "If forward takes **kwargs, Trainer expects the loss to be divided by "
        "num_items_in_batch. Do that, or remove **kwargs, or set accepts_loss_kwargs = False.",
    },
    "tail-window": {
        "torch": "Step at the end of each epoch too, and divide by the samples that the last "
        "window really holds. Or trim each epoch to a multiple of the global batch.",
        "accelerate": "Accelerate divides a short last window by the full accumulation. Trim the "
        "epoch to a multiple of the global batch, or rescale the loss in that window.",
        "lightning": "Lightning divides a short last window by the full accumulate_grad_batches. "
        "Trim the epoch to a multiple of the global batch, or rescale the loss in that window.",
    },
    "lost-gradients": {
        "torch": "Call backward for every micro-batch, and zero_grad once per update, straight "
        "after optimizer.step.",
        "accelerate": "Inside accumulate(), call zero_grad after optimizer.step, never before "
        "backward, and on the optimizer that prepare() returned.",
    },
    "replica-drift": {
        "torch": "Call the DDP wrapper, not the module inside it, and leave no_sync for the last "
        "micro-batch's forward pass. Without DDP, broadcast the weights once and all_reduce "
        "every gradient. Every trained parameter must be inside the wrapper.",
        "accelerate": "Pass every trained module through prepare(), and call what it returns.",
        "fabric": "Pass every trained module through fabric.setup, call what it returns, and turn "
        "no_backward_sync off for the last micro-batch.",
    },
    "clip-order": {
        "torch": "Clip once per update: after the last backward, the reduction and "
        "scaler.unscale_, and straight before optimizer.step.",
        "accelerate": "Call accelerator.clip_grad_norm_ only `if accelerator.sync_gradients`.",
        "lightning": "Use Trainer(gradient_clip_val=...), or clip straight before the step.",
        "trainer": "Use TrainingArguments(max_grad_norm=...), and no clipping of your own.",
    },
    "scheduler-clock": {
        "torch": "Step the scheduler once per applied update (with a GradScaler, only if "
        "get_scale() did not drop), and count its length in updates. The same global batch "
        "needs the same learning rate.",
        "accelerate": "A prepared scheduler ticks once per process. Leave it out of prepare() and "
        "step it `if accelerator.sync_gradients`, with its length in updates.",
        "lightning": 'Use interval="step" with trainer.estimated_stepping_batches as the length.',
    },
    "batch-statistics": {
        "torch": "Use GroupNorm or LayerNorm, or freeze the statistics with eval(). SyncBatchNorm "
        "pools the ranks, but not accumulated micro-batches. To keep BatchNorm, train with "
        "samestep and give the plan a norm_group.",
    },
    "coupled-loss": {
        "torch": "Accumulation cannot split this loss. Compute it once over the whole update: "
        "gather the embeddings or the sums from all ranks, and do not accumulate.",
    },
    "shared-rng": {
        "torch": "After building the model, seed each rank with seed + rank. In a dataset, draw "
        "from torch's generator, or seed your own from get_worker_info().seed.",
        "accelerate": "Use set_seed(seed, device_specific=True). In a dataset, draw from torch's "
        "generator, or seed your own from get_worker_info().seed.",
        "lightning": "Use seed_everything(seed, workers=True), and call "
        "torch.manual_seed(seed + self.global_rank) in on_fit_start.",
        "trainer": "Trainer seeds every rank alike. Call torch.manual_seed(args.seed + "
        "args.process_index) in a callback's on_train_begin.",
    },
    "empty-denominator": {
        "torch": "Never divide by a micro-batch's own count: 0/0 stays NaN when multiplied by "
        "zero. Sum the losses, and divide once by the update's count, clamped to at least 1.",
    },
    "rank-desync": {
        "torch": "Every rank must make the same collective calls in the same order. Move them out "
        "of `if rank == 0`, and give all ranks the same number of batches, or use DDP's join().",
    },
    "eval-padding": {
        "torch": "Shard the evaluation with indices[rank::processes] and no drop_last, then "
        "all_reduce sums and counts.",
        "accelerate": "Pass per-sample results through gather_for_metrics, with no drop_last.",
        "lightning": "Give the validation loader an unpadded sampler (use_distributed_sampler="
        "False) and log a torchmetrics object, or validate on one device.",
    },
    "logged-value": {
        "torch": "Keep the sum of the per-target losses and their count over the whole update, "
        "epoch or evaluation, all_reduce both, and log the quotient.",
        "accelerate": "Keep the sum of the per-target losses and their count, pass both through "
        "accelerator.reduce, and log the quotient when sync_gradients is set.",
        "lightning": "self.log(on_step=True) records only the last micro-batch. Log with "
        "on_step=False, on_epoch=True, sync_dist=True and batch_size set to the number of "
        "targets, or keep a sum and a count over the window yourself.",
        "trainer": "Trainer's eval_loss is a mean of batch means. Compute the figure from "
        "per-sample values in compute_metrics.",
    },
    "step-axis": {
        "torch": "Count optimizer updates, not micro-batches, and use that one count for every "
        "interval, logger and file name.",
        "lightning": "val_check_interval and batch_idx count micro-batches. Multiply the interval "
        "by accumulate_grad_batches, and use trainer.global_step elsewhere.",
    },
    "unexplained": {
        "torch": "Look for anything that depends on a micro-batch as a whole: padding that "
        "reaches a real position, state carried between batches, a counter of micro-batches. "
        "--report shows which layers differ most.",
    },
    "data-order": {"torch": "For one order, use one seeded DistributedSampler on every layout."},
    "random-noise": {"torch": "Compare layouts over several seeds, or with the noise off."},
    "unseeded": {"torch": "Call torch.manual_seed before building the model."},
    "data-parallel": {"torch": "Use DistributedDataParallel, whose split the check can vary."},
    "device-precision": {"torch": "To compare machines, turn these settings off."},
    "rounding": {"torch": "Nothing needs fixing."},
}

_SAMESTEP = {
    "batch-size": "Plan(batch_size=...) fixes the samples of a step, whatever the layout",
    "data-coverage": "a Plan gives every sample once per epoch, with no padding",
    "stale-shuffle": "a Plan shuffles each epoch anew",
    "mean-of-means": "return Mean(values, where=mask), which divides by the whole step's count",
    "loss-scale": "return a Mean, and nothing has to divide anything",
    "tail-window": 'Plan(tail="flush"), "carry" or "drop" ends an epoch alike on any layout',
    "lost-gradients": "step.update owns the gradients from the first micro-batch to the update",
    "replica-drift": "step.update reduces the gradients itself",
    "clip-order": "Learner(clip_norm=...) clips the whole, unscaled gradient",
    "scheduler-clock": "Learner(scheduler=...) steps once per update, and plan.steps is the total",
    "batch-statistics": "Run(bitwise=True) keeps the same micro-batches on any number of processes",
    "coupled-loss": "Joint(encode, combine) gives the loss all the rows of a step",
    "shared-rng": "a Run keys randomness by sample and step",
    "empty-denominator": "Mean(values, where=mask) lets a micro-batch be empty",
    "rank-desync": "a Run lets ranks hold different numbers of micro-batches, or none",
    "eval-padding": "run.evaluate counts each sample once",
    "logged-value": "step.log records the mean over the whole step or evaluation",
    "step-axis": "step.number and step.every(n) are the one clock",
    "data-order": "a Plan's order does not depend on the layout",
    "rounding": "Run(bitwise=True) gives the same bits on any number of processes",
}


def fix(cause: str, framework: str) -> str:
    own = _OWN[cause].get(framework, _OWN[cause]["torch"])
    return f"{own} With samestep: {_SAMESTEP[cause]}." if cause in _SAMESTEP else own
