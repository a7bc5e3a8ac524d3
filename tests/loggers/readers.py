"""Reads back what TensorBoard and an offline W&B run have stored."""

import json
import struct
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest

_BLOCK = 32768
_HEADER = struct.Struct("<IHB")  # A chunk's checksum, length and kind.
_WHOLE, _LAST = 1, 4


def tensorboard_curves(folder):
    """{tag: [(step, value), ...]}, through the reader that TensorBoard's Python server uses."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0})
    events.Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
        if events.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"
    }


@contextmanager
def offline_wandb(folder):
    """Keeps W&B off the network and inside `folder`, in child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CONSOLE", "off")
        for name in ("SILENT", "DISABLE_GIT", "_DISABLE_STATS", "_DISABLE_META"):
            patch.setenv(f"WANDB_{name}", "true")
        patch.setenv("WANDB__DISABLE_MACHINE_INFO", "true")
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(folder))
        import wandb

        try:
            yield wandb
        finally:
            wandb.teardown()


def wandb_files(folder):
    """The finished offline runs under `folder`, oldest first."""
    files = Path(folder).glob("**/offline-run-*/run-*.wandb")
    return sorted(files, key=lambda file: file.stat().st_mtime_ns)


def wandb_curves(file):
    """{key: [(x, value), ...]}, where x is from the axis that the run defines for that key."""
    axes, rows = {}, []
    for record in wandb_records(file):
        if record.HasField("metric") and record.metric.step_metric:
            assert record.metric.glob_name in ("", "*")
            # None stands for the pattern `*`, and "*" for a metric of that name.
            axes[record.metric.name or None] = record.metric.step_metric
        if record.HasField("history"):
            items = record.history.item
            rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
    curves = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if not key.startswith("_") and key not in axes.values():
                curves[key].append((row.get(axes.get(key, axes.get(None, "_step"))), value))
    return dict(curves)


def wandb_records(file):
    """W&B has no reader for its log: blocks of chunks, which join into protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(file).read_bytes()
    assert data.startswith(b":W&B")
    position, message = _HEADER.size, b""
    while position + _HEADER.size <= len(data):
        if (room := -position % _BLOCK) < _HEADER.size and room:
            position += room
            continue
        _, length, kind = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        message += data[position - length : position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(message)
            message = b""
