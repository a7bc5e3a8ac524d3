"""The private names of W&B that the loggers need. A test pins what each does."""

from typing import Any


def define_literal_metric(run: Any, name: str, axis: str) -> None:
    """`define_metric` for a name with a `*`, which it would refuse or take for a pattern."""
    from wandb.proto.wandb_internal_pb2 import MetricRecord  # type: ignore[attr-defined]

    record = MetricRecord(name=name, step_metric=axis)
    record.options.defined = True
    run._metric_callback(record)
