"""Start the observer in every Python process of a run, then any sitecustomize that this hides."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str) -> ModuleType:
    # By path: the script's interpreter need not have samestep, and importing it would load torch
    # before the script has set its environment.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.machinery.ModuleSpec("_samestep_check", None, is_package=True)
    spec.submodule_search_locations = [package]
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"_samestep_check.{name}")


def _start() -> None:
    directory, _, namespace = os.environ.get("SAMESTEP_CHECK_OUTSIDE", "").rpartition(" ")
    if namespace and os.readlink(f"/proc/self/ns/{namespace.partition(':')[0]}") == namespace:
        # The interpreter is a front for a process that was started elsewhere.
        _load("sandbox.kernel").join(directory)
    if "SAMESTEP_CHECK_RUN" in os.environ:
        _load("record.install").install(os.environ["SAMESTEP_CHECK_RUN"])


def _run_hidden() -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    _start()
except Exception:
    # Python would carry on, and the script would run with its files unshielded.
    traceback.print_exc()
    os._exit(70)
_run_hidden()
