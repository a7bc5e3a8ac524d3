"""Put the observer in place, without importing anything before the script does."""

import functools
import gc
import os
import pickle
import random
import threading
import time
from pathlib import Path
from typing import Any

from .network import keep_trackers_offline, refuse_connections
from .numpy_statistics import watch_numpy_statistics
from .patching import unobserved, when_imported, wrap
from .ranks import child_number, number_children

SEED = 0x5A3E57E9
# These run the model without training it: on stand-ins for tensors, or to record each operation,
# which would be the observer's too, or to audit a loss.
_UNOBSERVED = {
    "torch.jit": ("trace", "trace_module", "_get_trace_graph"),
    "torch.export": ("export", "export_for_training", "draft_export", "save", "load"),
    "torch.onnx": ("export",),
    "torch.fx": ("symbolic_trace",),
    "samestep.engine.compat": ("require_known_torch",),
    "samestep.noise.versions": ("require_keyed_paths",),
    "samestep.engine.step_engine": ("StepEngine._audit", "StepEngine._audit_groups"),
}


def install(directory: str) -> None:
    fields, protection = pickle.loads(Path(directory, "settings").read_bytes())
    threading.Thread(target=_follow, args=(fields["supervisor"],), daemon=True).start()
    if protection["network"] != "open":
        refuse_connections(Path(directory), protection["ports"], protection["network"] == "closed")
    keep_trackers_offline()
    if protection["unshielded"] is not None:
        from ..sandbox.mirror import Mirror
        from .shield import Shield

        Shield(Mirror(f"{directory}/root", protection["unshielded"])).install()
    # Each rank has its own seed, as it would unseeded: equal ones would look like shared noise.
    seed = SEED + child_number() if fields["controls"] else None
    number_children()
    watch_numpy_statistics()
    if seed is not None:
        random.seed(seed)
        when_imported("numpy.random", lambda module: module.seed(seed))
    # Collections take a fifth of the time to import torch, and find nothing.
    threshold = gc.get_threshold()
    gc.set_threshold(100_000)
    when_imported("torch", lambda _: _observe_torch(Path(directory), fields, seed, threshold))


def _follow(supervisor: int) -> None:
    """End this process if the check is killed and cannot do so."""
    try:
        while True:
            os.kill(supervisor, 0)
            time.sleep(1)
    except OSError:
        os._exit(1)


def _observe_torch(
    directory: Path, fields: dict[str, Any], seed: int | None, threshold: tuple[int, int, int]
) -> None:
    import torch

    from .compat import require_torch_names

    require_torch_names()

    from torch.utils._device import _device_constructors

    from ..events import Settings
    from .backward import Backwards
    from .collectives import watch_collectives
    from .cuda_on_cpu import run_cuda_on_cpu
    from .endings import watch_endings
    from .forwards import Forwards
    from .journal import Journal
    from .loaders import Loaders
    from .noise import Noise
    from .outputs import Outputs
    from .ranks import watch_spawning
    from .shuffles import Shuffles
    from .state import State
    from .statistics import Statistics
    from .updates import Optimizers

    # `with torch.device(...)` knows these functions by identity, and looks them up only once.
    _device_constructors()
    if seed is not None:
        torch.manual_seed(seed)
    journal = Journal(directory, Settings(**fields))
    loaders = Loaders(journal)
    optimizers = Optimizers(journal, loaders)
    optimizers.on_created.append(lambda: gc.set_threshold(*threshold))
    forwards = Forwards(journal, loaders, optimizers, seed)
    noise = Noise(journal, loaders, forwards, optimizers)
    Shuffles(journal, loaders, forwards, optimizers)
    statistics = Statistics(journal, loaders, forwards, optimizers)
    state = State(journal, forwards, optimizers)
    Backwards(journal, loaders, forwards, optimizers, noise, statistics, state)
    Outputs(journal, forwards, optimizers)
    watch_collectives(journal, optimizers)
    watch_spawning(journal)
    watch_endings(journal)
    if journal.settings.on_cpu:
        run_cuda_on_cpu(journal)

    def compiling(original: Any, *args: Any, **kwargs: Any) -> Any:
        if journal.caller():
            journal.fact("compiled")
        return original(*args, **kwargs)

    wrap(torch, "compile", compiling)
    for module in _UNOBSERVED:
        when_imported(module, _pause_in)


def _pause_in(module: Any) -> None:
    for path in _UNOBSERVED[module.__name__]:
        *owners, name = path.split(".")
        wrap(functools.reduce(getattr, owners, module), name, unobserved)
