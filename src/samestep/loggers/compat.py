"""The private names of W&B and of torch's SummaryWriter that the loggers need."""

from typing import Any


def define_literal_metric(run: Any, name: str, axis: str) -> None:
    """`define_metric` for a name with a `*`, which it would refuse or take for a pattern."""
    from wandb.proto.wandb_internal_pb2 import MetricRecord  # type: ignore[attr-defined]

    record = MetricRecord(name=name, step_metric=axis)
    record.options.defined = True
    run._metric_callback(record)


def add_event(writer: Any, event: Any, step: int) -> None:
    writer._get_file_writer().add_event(event, step=step)
