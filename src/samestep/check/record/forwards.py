"""Forward passes: what entered the model, and whether a backward pass later went through it."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.modules.batchnorm import _BatchNorm

from ..events import Inference
from .journal import Journal
from .loaders import Batch, Loaders
from .patching import Call, argument, wrap
from .sketch import row_hashes, tensors_in
from .updates import Optimizers

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "_FabricModule", "OptimizedModule"}


@dataclass(eq=False)
class Forward:
    """A call of an outermost module."""

    module: int
    batches: list[Batch]
    rows: list[str]
    shape: tuple[int, ...]
    entry: bool
    """Whether its input was data, and not another module's output."""
    reached: bool = False
    outputs: list[float] = field(default_factory=list)
    weightless: int = 0
    where: str | None = None


@dataclass
class Activation:
    """The output of a layer that has parameters."""

    edge: GradientEdge
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Forwards:
    def __init__(
        self, journal: Journal, loaders: Loaders, optimizers: Optimizers, seed: int | None
    ) -> None:
        self._journal, self._loaders, self._optimizers = journal, loaders, optimizers
        self._seed = seed
        self._axes: dict[int, int] = {}
        self._built: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._trained: set[int] = set()
        self._layer: Any = None
        self._last_output: torch.Tensor | None = None
        self.depth = self.abandoned = self.backwards = 0
        self.attention_at: str | None = None
        self.in_backward = False
        self.recent: list[Forward] = []
        self.activations: list[Activation] | None = [] if journal.settings.controls else None
        self.on_first_forward: list[Call] = []
        self.evaluating = self.noisy_inference = False
        self.epsilon = 0.0
        wrap(nn.Module, "_call_impl", self._call)
        wrap(nn.Module, "register_parameter", self._register)
        wrap(_BatchNorm, "__init__", self._build)
        wrap(nn.functional, "batch_norm", self._batch_norm)
        wrap(nn.DataParallel, "__init__", self._data_parallel)
        for name in ("scaled_dot_product_attention", "multi_head_attention_forward", "softmax"):
            wrap(nn.functional, name, self._attend)
        wrap(torch, "softmax", self._attend)
        wrap(torch.Tensor, "softmax", self._attend)

    def _attend(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self.depth and self.attention_at is None:
            self.attention_at = self._journal.line()
        return original(*args, **kwargs)

    def _register(self, original: Call, *args: Any, **kwargs: Any) -> None:
        # A parameter with no values is about to be loaded from a file.
        drawn = not getattr(argument(args, kwargs, 2, "param"), "is_meta", True)
        if drawn and not self._optimizers.exist and torch.initial_seed() == self._seed:
            self._journal.fact("unseeded")
        original(*args, **kwargs)

    def _build(self, original: Call, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._built[module] = self._journal.line()

    def _batch_norm(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        training = bool(argument(args, kwargs, 5, "training"))
        self._optimizers.statistics_moved |= training
        restored = not self._optimizers.statistics_moved and isinstance(self._layer, _BatchNorm)
        if not restored and not (training and torch.is_grad_enabled() and not self.evaluating):
            self._journal.fact("own-statistics")
        if training and not self.evaluating:
            built = self._layer is not None and self._built.get(self._layer)
            kind = type(self._layer).__name__ if built else "batch_norm"
            if kind != "SyncBatchNorm" or self._journal.settings.processes == 1:
                self._journal.fact("batch-norm", kind, built or None)
        return original(*args, **kwargs)

    def _data_parallel(self, original: Call, module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._journal.fact("data-parallel", str(len(module.device_ids)))

    def _call(self, original: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._layer = module
        if self.depth or self._loaders.loading or _is_transparent(module):
            output = original(module, *args, **kwargs)
            if self.depth:
                self._note_layer(module, output)
            return output
        forward = self._begin(module, list(tensors_in((args, kwargs))))
        self.depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.depth -= 1
        self._note_layer(module, output)
        self._finish(module, forward, output)
        return output

    def _begin(self, module: nn.Module, inputs: list[torch.Tensor]) -> Forward:
        if torch.is_grad_enabled() and not self.in_backward:
            self._optimizers.before_training(module)
            self.evaluating = False
            if not any(forward.module for forward in self.recent):
                for hook in self.on_first_forward:
                    hook()
        inputs = [t for t in inputs if t.dim() and t.layout == torch.strided and not t.is_nested]
        forward = Forward(id(module), self._loaders.trace(inputs), [], (), entry=False)
        if inputs and inputs[0].grad_fn is None and inputs[0].numel():
            forward.entry, forward.where = True, self._journal.line()
            forward.rows, forward.shape = self._rows(module, inputs)
        if not torch.is_grad_enabled():
            forward.module = 0
            if self._loaders.feeds_training and not self._optimizers.holds(module):
                self.evaluating = False  # A frozen encoder or teacher prepares the micro-batch.
            else:
                self.evaluating |= not module.training
        if not self.in_backward:
            self.recent = [*self.recent[-4095:], forward]
        return forward

    def _rows(
        self, module: nn.Module, inputs: list[torch.Tensor]
    ) -> tuple[list[str], tuple[int, ...]]:
        first, size = inputs[0], self._journal.settings.micro_batch
        time_first = first.dim() > 1 and first.shape[0] != size and first.shape[1] == size
        axis = self._axes.get(id(module), int(time_first))
        if torch.is_grad_enabled():
            self._axes[id(module)] = axis
        axis = min(axis, first.dim() - 1)
        count = first.shape[axis]
        # Other floating-point inputs may be carried state, which differs by rounding.
        others = [t for t in inputs[1:] if not t.is_floating_point() and t.dim() > axis]
        chosen = [first, *(t for t in others if t.shape[axis] == count and t.numel())]
        try:
            rows = row_hashes([tensor.movedim(axis, 0) for tensor in chosen])
        except (RuntimeError, TypeError, NotImplementedError):  # No values: meta, vmap, DTensor.
            rows = []
        return rows, tuple(first.movedim(axis, 0).shape[1:])

    def _note_layer(self, module: nn.Module, output: Any) -> None:
        if not module._parameters or self.in_backward or not torch.is_grad_enabled():
            return
        tensor = next(tensors_in(output), None)
        if tensor is None or not tensor.is_floating_point() or tensor.is_nested:
            return
        self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
        if torch.is_autocast_enabled(tensor.device.type):
            dtype = torch.get_autocast_dtype(tensor.device.type)
            self._journal.fact("precision", f"autocast to {str(dtype).removeprefix('torch.')}")
        if tensor.grad_fn is not None and tensor.dim() and type(tensor) is torch.Tensor:
            self._last_output = tensor
            if self.activations is not None:
                edge = get_gradient_edge(tensor)
                activation = Activation(edge, tuple(tensor.shape), tensor.dtype, tensor.device)
                self.activations = [*self.activations[-2047:], activation]

    def _finish(self, module: nn.Module, forward: Forward, output: Any) -> None:
        last, self._last_output = self._last_output, None
        if self.in_backward:
            return
        # Some scripts evaluate without no_grad.
        switched = not module.training and id(module) in self._trained
        if not torch.is_grad_enabled() or switched:
            trained = self._optimizers.holds(module)
            self.evaluating |= self._loaders.mark_evaluated(trained)
            if self.evaluating and forward.entry:
                noisy, lines = self.noisy_inference, (self._journal.guard(), self._journal.loop())
                self._journal.emit(Inference(forward.rows, noisy, forward.where, trained, *lines))
                self.noisy_inference = False
        if torch.is_grad_enabled():
            self._await_backward(forward, output, last)
            if module.training:
                self._trained.add(id(module))

    def _await_backward(self, forward: Forward, output: Any, last: torch.Tensor | None) -> None:
        def reach(_: Any) -> None:
            forward.reached |= self.in_backward

        def weigh(gradient: torch.Tensor | None) -> None:
            if gradient is not None and len(gradient) == len(forward.outputs):
                forward.weightless = int((~gradient.reshape(len(gradient), -1).any(1)).sum())

        if last is not None and last.requires_grad and last.numel() and len(last) <= 4096:
            forward.outputs = last.detach().reshape(len(last), -1)[:, 0].tolist()
            last.register_hook(weigh)
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(reach)

    def take(self) -> list[Forward]:
        """The forward passes of the micro-batch whose backward pass has just run."""
        self.backwards += 1
        reached = [forward for forward in self.recent if forward.reached]
        if not any(forward.entry or forward.batches for forward in reached):
            # Reentrant checkpointing runs the first module with no gradient.
            reached = [f for f in self.recent if f.entry and not f.module][-1:] + reached
        waiting = [forward for forward in self.recent if forward.module and not forward.reached]
        # Several forward passes may precede their backward passes.
        self.recent = waiting[-64:] if self.recent and self.recent[-1] in waiting else []
        modules = {forward.module for forward in reached}
        self.abandoned = sum(f.entry and f.module in modules for f in waiting if not self.recent)
        return reached


def _is_transparent(module: nn.Module) -> bool:
    """Wrappers come and go with the layout, so the module inside counts as the outermost."""
    if type(module).__name__ in _WRAPPERS:
        return True
    # Under DDP, Lightning calls training_step through the module's forward.
    if getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":
        return True
    return next(module.parameters(), None) is None
