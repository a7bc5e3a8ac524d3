"""What the check controlled, and what it could not look at. Silence must not read as a pass."""

from ..compare.study import Study
from ..events import WEIGHTS_CAP, Draw, Log


def controls(studies: list[Study]) -> list[str]:
    reference, others = studies[0], studies[1:]
    found = ["Generators that the script leaves unseeded were seeded, each rank differently."]
    if _stood_in(studies):
        found.insert(
            0, "What the script asks of CUDA and NCCL ran on the CPU and gloo, for want of GPUs."
        )
    elif reference.run.facts("on-cpu"):
        found.insert(0, "Every run was on the CPU.")
    if any(step.first.aligned for study in others for step in study.run.steps[1:]):
        also = " and BatchNorm statistics" if reference.run.facts("batch-norm") else ""
        found.append(f"Every update began from the reference's weights{also}.")
    if held := [fact.value for fact in reference.run.facts("weights-held") if fact.value != "0"]:
        found.append(
            f"To stay within {WEIGHTS_CAP >> 20} MiB of disk, every update after update {held[0]} "
            "began from the same weights as that one."
        )
    if fed := [str(study.layout) for study in others if study.run is not study.own]:
        found.append(f"{', '.join(fed)} ran again with the reference's samples in each update.")
    kinds = {draw.kind for study in studies for draw in study.own.events(Draw)}
    if "dropout" in kinds:
        found.append("Dropout was off.")
    if any("compiled" in study.own.recording.facts for study in studies):
        found.append("torch.compile was off.")
    if "noise" in kinds:
        found.append("Noise drawn by torch within a step was tied to the sample, not the layout.")
    return found


def _stood_in(studies: list[Study]) -> bool:
    return any("cuda-on-cpu" in study.own.recording.facts for study in studies)


def compared(study: Study) -> set[int]:
    """The updates in which every optimizer's gradient was held against the reference's."""
    missed = {c.step.number for c in study.comparisons if not c.comparable}
    return {c.step.number for c in study.comparisons} - missed


def _interruptions(studies: list[Study]) -> list[str]:
    found = []
    crashes: dict[str, list[str]] = {}
    for study in studies:
        if crash := study.own.recording.crash:
            crashes.setdefault(crash, []).append(str(study.layout))
    for crash, layouts in crashes.items():
        found.append(
            f"The end of the script, which crashed on {', '.join(layouts)} after the last update "
            f"that was needed: {crash}"
        )
    if refused := list(dict.fromkeys(a for s in studies for a in s.own.recording.refused)):
        found.append(
            f"What needs the network: a connection to {', '.join(refused[:5])} was refused. "
            "--network allows it."
        )
    return found


def unchecked(studies: list[Study]) -> list[str]:
    reference = studies[0]
    found = _interruptions(studies) + _not_reached(reference)
    if len(studies) == 1:
        found.append(
            "Whatever needs a comparison, since there is one layout: batch-size, step-axis, "
            "unexplained, and most of loss-scale and scheduler-clock."
        )
    if all(study.layout.processes == 1 for study in studies):
        found.append("Anything that takes several processes: no layout has more than one.")
    if len(studies) > 1 and all(study.layout.accumulation == 1 for study in studies):
        found.append("Anything that takes accumulation: no layout has any.")
    found += filter(None, map(_not_compared, studies[1:]))
    if not reference.run.events(Log):
        found.append(
            "Logged values: nothing reached TensorBoard, W&B, MLflow or a framework's logger."
        )
    if not reference.run.micro_batches:
        found.append("The weights of micro-batches: no call of backward reached the optimizer.")
    if reference.run.steps and not any(step.first.gradient.any() for step in reference.run.steps):
        found.append("The weights of samples and the loss's scale: every gradient was zero.")
    if any(study.run.facts("sharded") for study in studies):
        found.append(
            "Each micro-batch's own gradient under FSDP, so lost-gradients and coupled-loss may "
            "show as unexplained."
        )
    if _stood_in(studies):
        found.append("The arithmetic of GPU kernels, and anything that only NCCL does.")
    found.append("A resume: no run was stopped and continued from its checkpoint.")
    return found


def _not_reached(reference: Study) -> list[str]:
    run, found = reference.run, []
    epochs = reference.epochs
    stopped = f"the runs were stopped after update {len(run.steps)}; --steps goes further"
    why = "the script ended before it" if run.finished else stopped
    if not run.by_loader and len(epochs) < 2:
        found.append(
            "The end of an epoch (tail-window, stale-shuffle, most of data-coverage): there is no "
            f"DataLoader to mark it, and the samples had not begun to repeat when {why}."
            if not run.finished
            else (
                "A second epoch (stale-shuffle): no DataLoader marks one, and the samples did "
                "not repeat as a whole."
            )
        )
    elif not epochs or not epochs[0].complete:
        found.append(f"The end of the first epoch (tail-window, stale-shuffle): {why}.")
    elif len(epochs) < 2:
        found.append(f"A second epoch (stale-shuffle): {why}.")
    if not any(evaluation.position for evaluation in reference.evaluations):
        why = "the script ran none after an update" if run.finished else stopped
        found.append(f"Evaluation (eval-padding): {why}.")
    elif not run.finished:
        found.append(f"What happens later in training: {stopped}.")
    return found


def _not_compared(study: Study) -> str | None:
    steps = len((study.against or study).own.steps)
    missing = steps - sum(number <= steps for number in compared(study))
    if not missing:
        return None
    left = [c for c in study.comparisons if not c.comparable]
    if not study.comparisons:
        why = "its optimizer holds other parameters than the reference's"
    elif not left:
        why = f"it ended after update {len(study.run.steps)}"
    elif not (left[0].ours.usable and left[0].theirs.usable):
        why = "a gradient was not finite"
    elif not left[0].step.first.aligned:
        why = f"the weights do not fit in {WEIGHTS_CAP >> 20} MiB, so they could not be restored"
    else:
        why = study.trial.trouble or "they could not be given the reference's samples"
    text = f"The gradients of {missing} of {steps} updates on {study.layout}, because {why}."
    return text + " Only the factors in their losses were checked." * bool(left)
