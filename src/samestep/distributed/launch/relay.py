"""Shows a child's output on this process's own streams, which in a notebook are the cell."""

import codecs
import os
import time
from contextlib import suppress
from typing import IO, TextIO

# An unfinished line waits this long for its end, so that the ranks' lines do not mix.
_HOLD_SECONDS = 0.5
# No pipe holds more, so one read after a child's exit gets all that it wrote.
_READ_BYTES = 1 << 20


class Relay:
    def __init__(self, pipe: IO[bytes], target: TextIO) -> None:
        self.pipe = pipe
        self._target = target
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._held_since = 0.0
        os.set_blocking(pipe.fileno(), False)

    def pump(self) -> None:
        """Pass on what has arrived, without blocking."""
        if self.pipe.closed:
            return
        now = time.monotonic()
        with suppress(BlockingIOError):
            data = os.read(self.pipe.fileno(), _READ_BYTES)
            if not data:
                self.pipe.close()
            lines, newline, rest = (self._held + self._decoder.decode(data)).rpartition("\n")
            if newline or not self._held:
                self._held_since = now
            self._held = rest
            self._write(lines + newline)
        if self.pipe.closed or now - self._held_since > _HOLD_SECONDS:
            self._release()

    def close(self) -> None:
        self.pump()
        self._release()
        self.pipe.close()

    def _release(self) -> None:
        self._write(self._held)
        self._held = ""

    def _write(self, text: str) -> None:
        if not text:
            return
        encoding = getattr(self._target, "encoding", None) or "utf-8"
        # Training should outlast a closed terminal or a reader such as `head`.
        with suppress(OSError, ValueError):
            self._target.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._target.flush()
