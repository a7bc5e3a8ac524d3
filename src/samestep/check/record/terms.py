"""The terms of a loss, read from its autograd graph.

Whoever divided the loss, and wherever, the gradient that reaches a reduction is the weight that
its elements really had.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from .journal import Journal
from .patching import Call, argument, wrap

_TAG, _SCALED = "samestep", "samestep factor"
_LOSSES = (
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits kl_div poisson_nll_loss gaussian_nll_loss ctc_loss "
    "soft_margin_loss multilabel_soft_margin_loss multi_margin_loss hinge_embedding_loss "
    "cosine_embedding_loss margin_ranking_loss triplet_margin_loss"
)
_PER_ROW = ("ctc", "multi", "cosine", "triplet")
_LINEAR = (
    "Add Sub Rsub Neg ToCopy Clone View Reshape UnsafeView Squeeze Unsqueeze Alias Stack Sum Mean "
    "NanToNum"
)


@dataclass
class Reduction:
    edge: GradientEdge
    kind: str
    where: str | None
    value: torch.Tensor | None
    count: Any
    coefficient: float = 0.0


def tag_reductions(journal: Journal) -> None:
    """Make each reduction to a scalar note its line, value and denominator on its graph node."""

    def tagger(name: str) -> Call:
        def around(original: Call, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            node = getattr(result, "grad_fn", None)
            if node is not None and type(result) is torch.Tensor and result.dim() == 0:
                source = argument(args, kwargs, 0, "input")
                if isinstance(source, torch.Tensor) and not _holds_scalars(source):
                    kind, count = _describe(name, source, args, kwargs)
                    node.metadata[_TAG] = (kind, journal.line(), result.detach().clone(), count)
            return result

        return around

    for name in _LOSSES.split():
        wrap(functional, name, tagger(name))
    for name in ("mean", "sum"):
        wrap(torch, name, tagger(name))
        wrap(torch.Tensor, name, tagger(name))

    def scaling(power: int, original: Call, loss: torch.Tensor, factor: Any) -> Any:
        result = original(loss, factor)
        if type(factor) in (int, float) and factor > 0 and type(result) is torch.Tensor:
            node: Any = result.grad_fn if result.dim() == 0 else None
            if node is not None and (line := journal.caller()):
                node.metadata[_SCALED] = (line, float(factor) ** power)
        return result

    for name, power in (("truediv", -1), ("itruediv", -1), ("mul", 1), ("rmul", 1), ("imul", 1)):
        wrap(torch.Tensor, f"__{name}__", functools.partial(scaling, power))


def _holds_scalars(tensor: torch.Tensor) -> bool:
    stacked = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("StackBackward")
    return tensor.dim() == 0 or (tensor.dim() == 1 and stacked)


def _describe(
    name: str, source: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, Any]:
    words = [a for a in (*args, kwargs.get("reduction")) if isinstance(a, str)]
    if name == "sum" or "sum" in words or kwargs.get("size_average") is False:
        return "sum", None
    if name in ("cross_entropy", "nll_loss"):
        target = argument(args, kwargs, 1, "target")
        if target.is_floating_point():
            return "mean", source.numel() // max(1, source.shape[min(1, source.dim() - 1)])
        weight = argument(args, kwargs, 2, "weight")
        real = target[target != argument(args, kwargs, 4, "ignore_index", -100)]
        return "mean", real.numel() if weight is None else weight.detach()[real.long()].sum()
    if "batchmean" in words or name.startswith(_PER_ROW):
        return "mean", source.shape[int(name == "ctc_loss")]
    return "mean", source.numel()


def find_reductions(loss: torch.Tensor) -> tuple[list[Reduction], list[tuple[str, float]]]:
    """The scalars of which the loss is a weighted sum, and the user's lines that scaled them."""
    scalings: list[tuple[str, float]] = []
    found: list[Reduction] = []
    seen: set[tuple[Any, int]] = set()
    waiting: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
    while waiting:
        node, number = place = waiting.pop()
        if node is None or place in seen:
            continue
        seen.add(place)
        inputs = [edge for edge in node.next_functions if edge[0] is not None]
        name = node.name().rpartition(":")[2].partition("Backward")[0]
        if _TAG in node.metadata:
            found.append(Reduction(GradientEdge(node, number), *node.metadata[_TAG]))
        elif name == "_DDPSink" and len(node.next_functions) > number:
            waiting.append(node.next_functions[number])
        elif _is_linear(name, node, inputs):
            scalings += filter(None, [node.metadata.get(_SCALED)])
            waiting.extend(reversed(inputs))
        elif inputs:
            where = _nearest_line(node)
            found.append(Reduction(GradientEdge(node, number), "other", where, None, None))
    return found, scalings[:16]


def _nearest_line(node: Any) -> str | None:
    """That of a sum or a mean which a scalar was made from, as a ratio of two sums is."""
    waiting = [node]
    for each in itertools.islice(waiting, 32):
        if _TAG in each.metadata:
            line: str | None = each.metadata[_TAG][1]
            return line
        waiting += [child for child, _ in each.next_functions if child is not None]
    return None


def _is_linear(name: str, node: Any, inputs: list[Any]) -> bool:
    if name != "Stack" and any(_size(edge) > 1 and not _is_stack(edge[0]) for edge in inputs):
        return False
    if name in ("Mul", "Div"):
        return len(inputs) == 1 and (name == "Mul" or node.next_functions[0][0] is not None)
    return name in _LINEAR.split()


def _is_stack(node: Any) -> bool:
    inputs = [edge for edge in node.next_functions if edge[0] is not None]
    return bool(node.name().startswith("StackBackward")) and all(_size(e) == 1 for e in inputs)


def _size(edge: tuple[Any, int]) -> int:
    return math.prod(edge[0]._input_metadata[edge[1]].shape)
