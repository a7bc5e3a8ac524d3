"""Checkpoints, which count where the script asked for them, whichever thread writes them later."""

import dataclasses
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..events import Saved
from .journal import Journal
from .patching import Call, argument, when_imported, wrap

_ASKED = "_samestep_check_asked"


class Saves:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        wrap(torch, "save", self._save)
        when_imported("safetensors.torch", lambda m: wrap(m, "save_file", self._save))
        when_imported("torch.distributed.checkpoint", lambda m: wrap(m, "save", self._save))
        wrap(threading.Thread, "start", self._start)
        wrap(ThreadPoolExecutor, "submit", self._submit)

    def _asked(self) -> Saved:
        """Where the training thread was when it gave out the work that this thread is doing."""
        journal = self._journal
        asked: Saved | None = vars(threading.current_thread()).get(_ASKED)
        if asked is None or threading.get_ident() == journal.training_thread:
            return Saved(journal.line(), journal.guard(), journal.updates)
        return dataclasses.replace(asked)

    def _start(self, original: Call, thread: threading.Thread) -> None:
        vars(thread)[_ASKED] = self._asked()
        original(thread)

    def _submit(self, original: Call, pool: Any, work: Call, /, *args: Any, **kwargs: Any) -> Any:
        asked = self._asked()

        def run() -> Any:
            vars(threading.current_thread())[_ASKED] = asked
            return work(*args, **kwargs)

        return original(pool, run)

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        # Tensors are also saved to memory, to be sent elsewhere. Lightning's checkpoints begin so.
        in_memory = isinstance(argument(args, kwargs, 1, "f"), io.BytesIO)
        if not in_memory or "lightning" in str(sys._getframe(2).f_globals.get("__name__")):
            saved = self._asked()
            if threading.get_ident() == self._journal.training_thread:
                saved.after_updates = None
            self._journal.emit(saved)
        return original(*args, **kwargs)
