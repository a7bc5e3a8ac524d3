"""A run as its directory tells it: from its record, or else from its checkpoints' manifests."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.compare.log import Curve, Log, paired, read_log
from samestep.errors import InputError
from samestep.record import files

Attempt = dict[str, Any]

METRICS, TIMING = "metrics.jsonl", "timing.jsonl"
SECTIONS = (
    "plan", "config", "model", "optimizer", "scheduler", "code",
    "options", "layout", "precision", "hardware", "libraries",
)  # fmt: skip

_MANIFEST = "manifest.json"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass
class StoredRun:
    path: Path
    attempts: list[Attempt]
    has_record: bool
    updates: files.Rows
    log: Log
    last_step: int
    has_ended: bool | None
    """False if it is going or was cut off. None if the directory does not say."""

    def values(self, section: str, name: str) -> list[Any]:
        """In each attempt that has it."""
        sections = (attempt.get(section) or {} for attempt in self.attempts)
        return [facts[name] for facts in sections if name in facts]

    def noted(self, kind: str) -> list[tuple[int, Any]]:
        """The notes of what was "evaluated", or of what the loss "reads", each with its step."""
        notes = (note for attempt in self.attempts for note in attempt.get("notes", ()))
        return [(note["step"], note[kind]) for note in notes if kind in note]

    def learner_name(self, number: int) -> str:
        """Its key in `state`."""
        names = self.attempts[-1].get("learners") or [] if self.attempts else []
        return str(names[number]) if number < len(names) else f"learner {number + 1}"

    def recorded_curves(self) -> dict[str, Curve]:
        """Under the names that a log would give them. Of several updates, a step's first."""
        curves = {}
        learners = np.setdiff1d(self.updates["learner"], [files.NO_UPDATE])
        for learner in learners:
            own = np.flatnonzero(self.updates["learner"] == learner)
            steps, first = np.unique(self.updates["step"][own].astype(np.int64), return_index=True)
            prefix = f"{self.learner_name(learner)}/" * (len(learners) > 1)
            columns = (
                self.updates["loss"],
                self.updates["norm"],
                self.updates["settings"][:, 0, files.MOST],
            )
            for name, column in zip(("loss", "grad_norm", "lr"), columns, strict=True):
                curves[prefix + name] = Curve(steps, column[own[first]].astype(np.float64))
        return curves


def read_run(path: Path) -> StoredRun:
    _require_run(path)
    attempts, (updates, is_whole) = files.read_attempts(path), files.read_updates(path)
    for attempt in attempts:
        _require_known(path, attempt)
    log, manifest = read_log(path / METRICS), _newest_manifest(path)
    steps = [log.last_step, int(updates["step"].max(initial=0)), manifest.get("step", 0)]
    end = attempts[-1].get("end") if attempts else None
    has_record = bool(attempts)
    if manifest and (not attempts or attempts[0]["after_step"]):
        began = _attempt_of(manifest) | {"model": _model_in(manifest["folder"])}
        # A later attempt wrote that manifest, so it tells nothing of the earlier machine.
        attempts.insert(0, {"after_step": 0} if attempts else began)
    run = StoredRun(path, attempts, has_record, updates, log, max(steps), None)
    if manifest.get("finished") or run.last_step in run.values("plan", "steps")[-1:]:
        run.has_ended = True
    elif has_record:
        run.has_ended = end is not None and not end["error"]
    if end and not end["error"]:
        run.last_step = max(run.last_step, end["step"])
    if run.has_ended is not False:
        _require_whole(run, is_whole)
    return run


def continued_in(run: StoredRun) -> Path | None:
    """Lightning resumes a run in a new `version_N`, whose record begins with the earlier starts."""

    def starts(path: Path) -> list[Attempt]:
        return [each | {"notes": None, "end": None} for each in files.read_attempts(path)]

    with suppress(OSError):
        own, versions = starts(run.path), _versions(run.path.resolve().parent, "")
        for path in versions if own and run.path.resolve() in versions else ():
            if len(other := starts(path)) > len(own) and other[: len(own)] == own:
                return path
    return None


def _versions(folder: Path, below: str) -> list[Path]:
    """Lightning's runs, from the newest."""
    found = filter(_is_run, folder.glob(f"{below}version_*"))
    return sorted(found, key=lambda path: (len(path.name), path.name), reverse=True)


def _require_run(path: Path) -> None:
    if not path.exists():
        raise InputError(f"There is no {path}. Pass the `directory` of a run.")
    if path.is_dir() and _is_run(path):
        return
    what = "a file" if not path.is_dir() else "a checkpoint" if (path / _MANIFEST).exists() else ""
    for parent in path.resolve().parents[:2]:
        if _is_run(parent):
            raise InputError(f"{path} is {what or 'a folder'} of a run. Pass the run: {parent}")
    inside = sorted(each for each in path.iterdir() if _is_run(each)) if path.is_dir() else []
    inside = _versions(path, "") or inside or _versions(path, "*/")
    fix = f"Pass one of its runs, such as {inside[0]}" if inside else "Pass the `directory` of one."
    problem = f"is {what}" if what else f"has no {METRICS}, record or checkpoints"
    raise InputError(f"{path} {problem}, so it is not a run. {fix}")


def _is_run(path: Path) -> bool:
    has_file = any((path / name).is_file() for name in (METRICS, files.ATTEMPTS))
    return has_file or any(path.glob(f"checkpoints/*/{_MANIFEST}"))


def _require_known(path: Path, attempt: Attempt) -> None:
    if attempt.get("format") != files.FORMAT:
        raise InputError(
            f"The record in {path} has format {attempt.get('format')!r:.20}, and this samestep "
            f"reads format {files.FORMAT}. Compare with the version that wrote it."
        )
    end = attempt.get("end", {"step": 0, "error": None})
    is_end = isinstance(end, dict) and type(end.get("step")) is int and "error" in end
    has_sections = all(_is_nested(attempt.get(n) or {}, 1) for n in (*SECTIONS, "weights"))
    has_learners = isinstance(attempt.get("learners", []), list)
    has_holders = _is_nested(attempt.get("holders", {}), 3)
    has_notes = files.are_notes(attempt.get("notes", []))
    if not (is_end and has_sections and has_learners and has_holders and has_notes):
        raise InputError(f"{path / files.ATTEMPTS} was edited. {_without_record(path)}")


def _is_nested(value: Any, depth: int) -> bool:
    if not depth:
        return True
    return isinstance(value, dict) and all(_is_nested(each, depth - 1) for each in value.values())


def _require_whole(run: StoredRun, has_whole_updates: bool) -> None:
    log = run.path / METRICS
    if run.log.is_cut_short:
        raise InputError(
            f"{log} ends in half a line, after step {run.log.last_step:,}: it was cut short, or "
            "the run is still going. Copy it again once the run has ended."
        )
    if not has_whole_updates:
        raise InputError(
            f"{run.path / files.UPDATES} is damaged after {len(run.updates):,} updates. "
            + _without_record(run.path)
        )
    for recorded, curve in run.recorded_curves().items():
        for name, logged in run.log.curves.items():
            if recorded.endswith("loss") and name.rpartition("/")[2] == "loss":
                steps, ours, theirs = paired(curve, logged)
                differs = (ours != theirs) & np.isfinite(ours)
                # A loop that logs another update of the step, or a mean, differs far more often.
                if 0 < differs.sum() <= len(steps) // 10:
                    raise InputError(
                        f'In {log}, "{name}" is the recorded loss except at step '
                        f"{steps[differs][0]:,}, so the log was edited. Restore it, or remove it "
                        "to compare by the record alone."
                    )


def _without_record(path: Path) -> str:
    return f"Copy it again, or remove {path / files.FOLDER} to compare by the logs alone."


def _newest_manifest(path: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    found: list[dict[str, Any]] = []
    has_numbered = False
    for folder in sorted(path.glob("checkpoints/[!.]*"), reverse=True):
        is_numbered = folder.name.startswith("step-")
        if is_numbered and has_numbered:
            continue
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            _attempt_of(manifest)
            found.append(manifest | {"step": int(manifest["step"]), "folder": folder})
            has_numbered |= is_numbered
    return max(found, key=lambda manifest: manifest["step"], default={})


def _model_in(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError):
        return {"BatchNorm": b"running_mean" in (checkpoint / "state.json").read_bytes()}
    return {}


def _attempt_of(manifest: dict[str, Any]) -> Attempt:
    """What a manifest has of an attempt's facts, under the record's names."""
    bits, plan = manifest["bits"], {"norm_group": None} | manifest["plan"]
    learners = {n: each for n, each in manifest["state"].items() if each["kind"] == "learner"}
    settings: dict[str, dict[str, Any]] = {"optimizer": {}, "scheduler": {}}
    for name, learner in learners.items():
        prefix = f"{name}: " * (len(learners) > 1)
        schedulers = learner.get("began", learner)["schedulers"]
        optimizers = [files.by_setting(each) for each in learner["optimizers"]]
        settings["optimizer"] |= files.numbered(optimizers, prefix)
        settings["scheduler"] |= files.numbered(schedulers, prefix)
    is_on_cpu = bits["processor"].endswith(")")
    kernels = bits["float32 precision"][2:] if is_on_cpu else bits["float32 precision"][:2]
    return settings | {
        "after_step": 0,
        "plan": {name: value for name, value in plan.items() if name != "last"}
        | {"noise": manifest.get("noise", "micro_batch")},
        "config": manifest.get("config"),
        "layout": {"processes": manifest["processes"]}
        | {name: bits[name] for name in ("micro_batch", "micro_tokens", "bitwise")},
        "precision": {
            "autocast": sorted({_DTYPES[each] for each in bits["precision"] if each}),
            "float32 kernels": sorted(set(kernels) - {"ieee", "none"}),
        },
        "hardware": {"processor": bits["processor"]},
        "libraries": {name: bits[name] for name in ("torch", "samestep")},
    }
