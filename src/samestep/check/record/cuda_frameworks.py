"""Frameworks that are told to use GPUs get the CPU, with a process for each GPU."""

import inspect
from typing import Any

from .journal import Journal
from .patching import Call, when_imported, wrap

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def move_frameworks(journal: Journal) -> None:
    def connector(original: Call, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        accelerator = call.arguments.get("accelerator", "auto")
        devices = call.arguments.get("devices", "auto")
        if accelerator in ("gpu", "cuda"):
            journal.fact("cuda-on-cpu")
        if accelerator in ("gpu", "cuda", "auto"):
            if devices in ("auto", -1, "-1"):
                devices = journal.settings.processes
            elif isinstance(devices, str) and "," in devices:
                devices = len(devices.strip(",").split(","))
            elif isinstance(devices, list | tuple):
                devices = len(devices)
            call.arguments.update(accelerator="cpu", devices=devices)
        original(*call.args, **call.kwargs)

    def arguments(original: Call, self: Any) -> None:
        if not self.use_cpu and (self.bf16 or self.fp16 or self.tf32):
            journal.fact("cuda-on-cpu")
        self.use_cpu, self.tf32 = True, None
        self.ddp_backend = "gloo" if self.ddp_backend == "nccl" else self.ddp_backend
        original(self)

    def watch(module: Any) -> None:
        wrap(getattr(module, _CONNECTORS[module.__name__]), "__init__", connector, always=True)

    for name in _CONNECTORS:
        when_imported(name, watch)
    when_imported(
        "transformers.training_args",
        lambda module: wrap(module.TrainingArguments, "__post_init__", arguments, always=True),
    )
