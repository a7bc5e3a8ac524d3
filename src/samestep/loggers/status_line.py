"""A terminal's last line, which gives way to whatever the program prints.

rich's live display would print that text itself: it reads markup in it, and wraps it.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

_ERASE = "\r\x1b[K"


class StatusLine:
    """It is on standard error, which must be a terminal."""

    def __init__(self) -> None:
        self._terminal = sys.stderr
        self._text = ""
        self._is_drawn = self._is_mid_line = False
        self._streams = {
            name: _Stream(getattr(sys, name), self)
            for name in ("stdout", "stderr")
            if getattr(sys, name).isatty()
        }
        for name, stream in self._streams.items():
            setattr(sys, name, stream)

    def show(self, text: str) -> None:
        self._text = text
        if text and not self._is_mid_line:
            self._is_drawn = True
            self._put(_ERASE + text)

    def print_above(self, stream: TextIO, text: str) -> int:
        if self._is_drawn and text:
            self._is_drawn = False
            self._put(_ERASE)
        written = stream.write(text)
        if text:
            # After a return, as another bar leaves one, the line is free for the next `show`.
            self._is_mid_line = not text.endswith(("\n", "\r"))
            if self._text and text.endswith("\n"):
                stream.flush()
                self.show(self._text)
        return written

    def close(self) -> None:
        """Leave the line on the screen."""
        for name, stream in self._streams.items():
            with suppress(OSError):
                stream.flush()
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.inner)
        self._put(f"\n{self._text}\n" if self._is_mid_line else "\n")
        self._text, self._is_drawn = "", False

    def _put(self, text: str) -> None:
        with suppress(OSError):  # The terminal may close before the signal to stop arrives.
            self._terminal.write(text)
            self._terminal.flush()


class _Stream:
    def __init__(self, inner: TextIO, line: StatusLine) -> None:
        self.inner = inner
        self._line = line

    def write(self, text: str) -> int:
        return self._line.print_above(self.inner, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
