"""TensorBoard, through torch's SummaryWriter."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.loggers.compat import add_event


class TensorBoard:
    """Writes to the user's writer, which stays open, or to a writer of its own in a folder."""

    def __init__(self, writer_or_folder: Any) -> None:
        self._folder = writer_or_folder if isinstance(writer_or_folder, Path) else None
        self._writer = writer_or_folder

    def start(self, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from torch.utils.tensorboard import SummaryWriter

        self._first_step = first_step
        if self._folder is not None:
            _outwait_earlier_files(self._folder)
            self._writer = SummaryWriter(str(self._folder), flush_secs=10)
        elif first_step == 1:
            # A marker would hide whatever else the user has written with this writer.
            return
        # A start marker hides the points from its step on, which a resumed run writes again.
        # TensorBoard's Python reader ignores the first marker of a folder, hence two.
        for _ in range(2):
            marker = Event(session_log=SessionLog(status=SessionLog.START))
            add_event(self._writer, marker, first_step if first_step > 1 else 0)

    def log_config(self, config: Mapping[str, Any]) -> None:
        self.log(self._first_step - 1, {"config": json.dumps(config, indent=1, ensure_ascii=False)})

    def log(self, step: int, values: Mapping[str, float | str]) -> None:
        for name, value in values.items():
            if isinstance(value, str):
                # TensorBoard reads text as Markdown, in which an indented block stays as it is.
                block = "\n".join(f"    {line}" for line in value.splitlines())
                self._writer.add_text(name, block, global_step=step)
            else:
                self._writer.add_scalar(name, value, global_step=step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._folder is None:
            self._writer.flush()
        else:
            self._writer.close()


def _outwait_earlier_files(folder: Path) -> None:
    """Event files are read in name order, and a name tells the time only to the second."""
    now = time.time()
    if any(folder.glob(f"events.out.tfevents.{int(now):010d}.*")):
        time.sleep(1 - now % 1)
