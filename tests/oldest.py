"""Runs the tests on the oldest versions that pyproject.toml allows: `make test-oldest`.

No one environment holds all floors, since TRL needs a later NumPy than samestep does, and so on.
So each stage adds extras to a new environment, and a test runs in the first that has what it
imports. Loaded with `-p`, this file is also the pytest plugin that sees to that.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
_CORE = ["lightning", "tensorboard", "wandb"]
# The extras that are at their floors ("" is samestep's own dependencies), other extras that tests
# use beside them, and other packages.
STAGES = {
    "core": (["", *_CORE], [], []),
    "transformers": (["transformers"], _CORE, ["datasets", "peft"]),
    "sentence-transformers": (["sentence-transformers"], _CORE, ["peft"]),
    "trl": (["trl"], [*_CORE, "sentence-transformers"], ["peft"]),
}
_IN_EVERY_STAGE = ("torch", "transformers")
"""At their floors wherever they are installed."""
_ADDED_LATER = ("accelerate", "datasets", "peft", "sentence_transformers", "transformers", "trl")
_RECORD = "SAMESTEP_OLDEST_RECORD"
_WAITS = "waits for a later stage"


def floors(requirements):
    found = {}
    for each in map(Requirement, requirements):
        if each.name != "samestep":
            bounds = [bound.version for bound in each.specifier if bound.operator == ">="]
            if not bounds:
                sys.exit(f"pyproject.toml gives {each.name} no floor.")
            found[each.name] = bounds[0]
    return found


def uv(*arguments):
    command = [sys.executable, "-m", "uv", *arguments, "--quiet"]
    subprocess.run(command, cwd=ROOT, check=True)


def install(folder, project, stage):
    own, others, tools = STAGES[stage]
    groups = project["optional-dependencies"] | {"": project["dependencies"]}
    below = floors([*groups[""], *groups["transformers"]])
    pins = {name: below[name] for name in _IN_EVERY_STAGE}
    pins |= floors(line for name in own for line in groups[name])
    lines = [*map("==".join, pins.items())]
    uv("venv", "--clear", "--python", project["requires-python"].removeprefix(">="), folder)
    (folder / "floors.txt").write_text("\n".join(lines))
    wanted = ["--editable", f".[{','.join(filter(None, ['test', *own, *others]))}]", *tools]
    uv("pip", "install", "--python", folder, "--constraint", folder / "floors.txt", *wanted)
    print(f"\n{stage}:", *lines, flush=True)


def main(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    staged = {name for own, _, _ in STAGES.values() for name in own}
    if unstaged := project["optional-dependencies"].keys() - staged - {"dev", "test"}:
        sys.exit(f"No stage tests the extras {sorted(unstaged)}. Add them to STAGES.")
    home, failures = ROOT / ".venv-oldest", []
    record = home / "tests.json"
    record.unlink(missing_ok=True)
    for stage in STAGES:
        install(home / stage, project, stage)
        command = [home / stage / "bin/python", "-m", "pytest", "-p", "tests.oldest", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {_RECORD: str(record)})
        if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            failures.append(f"Tests failed in the stage {stage}.")
    outcomes = json.loads(record.read_text()) if record.exists() else {}
    failures += [f"No stage could run {test}." for test, has_run in outcomes.items() if not has_run]
    sys.exit("\n".join(failures) or None)


class Stage:
    """Leaves out the tests that have run, and puts off those that need an absent package."""

    def __init__(self, record):
        self._record = record
        self._has_run = json.loads(record.read_text()) if record.exists() else {}
        absent = "|".join(name for name in _ADDED_LATER if find_spec(name) is None) or "(?!)"
        self._lack = re.compile(rf"(No module named .?'|`samestep\.\w+` needs )({absent})\b")

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[i for i in items if self._has_run.get(i.nodeid)])
        items[:] = [item for item in items if not self._has_run.get(item.nodeid)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        report = yield
        if self._put_off(report):
            self._has_run.setdefault(report.nodeid, False)
        elif report.nodeid in self._has_run:
            self._has_run[report.nodeid] = True
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        report = yield
        if report.when != "teardown":
            self._has_run[report.nodeid] = not self._put_off(report)
        return report

    def pytest_sessionfinish(self):
        self._record.write_text(json.dumps(self._has_run))

    def _put_off(self, report):
        if not (report.failed and self._lack.search(report.longreprtext + report.capstderr)):
            return False
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, _WAITS)
        return True


def pytest_configure(config):
    config.pluginmanager.register(Stage(Path(os.environ[_RECORD])))


if __name__ == "__main__":
    main(sys.argv[1:])
