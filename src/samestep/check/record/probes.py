"""Questions put to a micro-batch's graph by extra backward passes that never reach `.grad`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ..events import Sketch
from .forwards import Activation
from .updates import RecordedGroup


def walk(roots: Iterable[Any], stop: Any = ()) -> Iterator[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node not in stop:
                waiting.extend(child for child, _ in node.next_functions)


def _below(nodes: Iterable[Any]) -> set[Any]:
    return set(walk(child for node in nodes for child, _ in node.next_functions))


def is_repeatable(loss: torch.Tensor) -> bool:
    """Custom functions may communicate or accumulate, so a graph with one is left alone."""
    return not any(
        isinstance(node, BackwardCFunction) and type(node).__name__ != "_DDPSinkBackward"
        for node in walk([loss.grad_fn])
    )


def gradient_of(
    edges: Sequence[GradientEdge], seeds: Sequence[float], groups: Sequence[RecordedGroup]
) -> dict[str, Sketch]:
    """The sketched gradient of a weighted sum of scalars."""
    places = [(g, i, p) for g in groups for i, p in enumerate(g.parameters) if p.requires_grad]
    shapes = [edge.node._input_metadata[edge.output_nr] for edge in edges]
    filled = [
        torch.full(tuple(like.shape), seed, dtype=like.dtype, device=like.device)
        for like, seed in zip(shapes, seeds, strict=True)
    ]
    gradients = torch.autograd.grad(
        edges, [place[2] for place in places], filled, retain_graph=True, allow_unused=True
    )
    sketches: dict[str, Sketch] = {}
    for (group, index, _), gradient in zip(places, gradients, strict=True):
        if gradient is not None:
            sketch = sketches.setdefault(group.key, group.sketcher.zeros())
            group.sketcher.add(sketch, index, gradient)
    return sketches


def rounding(nudged: dict[str, Sketch], real: dict[str, Sketch], factor: float) -> float | None:
    """How far one gradient moves when every product in its backward pass rounds differently."""
    keys = [key for key in real if key in nudged]
    size = sum(float(np.linalg.norm(real[key])) for key in keys)
    error = sum(float(np.linalg.norm(nudged[key] / factor - real[key])) for key in keys)
    return error / size if size > 0 and np.isfinite(error) else None


def _heads_and_stems(
    loss: torch.Tensor, activations: Sequence[Activation]
) -> tuple[list[Activation], list[Activation]]:
    """The last layers before the loss, and all that lead to them."""
    layers = {activation.edge.node: activation for activation in activations}
    nearest = [node for node in walk([loss.grad_fn], stop=layers) if node in layers]
    inner = _below(nearest)
    heads = [layers[node] for node in nearest if node not in inner]
    return heads, [layer for node, layer in layers.items() if node in inner]


def dependence(
    loss: torch.Tensor, activations: Sequence[Activation], rows: int
) -> tuple[bool | None, bool | None]:
    """Whether the model mixes samples, and whether the loss does; None where it cannot be told."""
    heads, stems = _heads_and_stems(loss, activations)
    if not heads or rows < 2:
        return None, None
    return _mixes(heads[0], stems, rows), _couples(loss, heads, rows)


def crosses_samples(loss: torch.Tensor, activations: Sequence[Activation], samples: int) -> bool:
    """Whether the end of one row that holds several samples depends on its beginning."""
    heads, stems = _heads_and_stems(loss, activations)
    leading = heads[0].shape[:-1] if heads else ()
    one_row = len(leading) == 1 or (len(leading) == 2 and 1 in leading)
    stems = [stem for stem in stems if stem.shape[:-1] == leading][:4]
    if not (one_row and stems and 1 < samples < np.prod(leading)):
        return False
    axis = int(np.argmax(leading))
    poke, inputs = _poke(heads[0], axis).flip(axis), [stem.edge for stem in stems]
    responses = torch.autograd.grad(
        [heads[0].edge], inputs, [poke], retain_graph=True, allow_unused=True
    )
    return any(r is not None and bool(r.select(axis, 0).nan_to_num().any()) for r in responses)


def _axes(shape: Sequence[int], rows: int) -> list[int]:
    """The dimensions that may count samples."""
    leading = shape[:2] if len(shape) > 2 else shape[:1]
    return [axis for axis, size in enumerate(leading) if size == rows]


def _poke(layer: Activation, axis: int) -> torch.Tensor:
    """An irregular pattern on the first sample only."""
    poke = torch.zeros(layer.shape, dtype=layer.dtype, device=layer.device)
    first = poke.select(axis, 0)
    first.copy_(torch.arange(1, first.numel() + 1).mul(1.7).sin().reshape(first.shape))
    return poke


def _spreads(response: torch.Tensor | None, axis: int, rows: int) -> bool:
    """Whether samples other than the first respond."""
    if response is None or not response.numel():
        return False
    sizes = response.movedim(axis, 0).reshape(response.shape[axis], -1).abs().amax(1).float()
    responding = sizes > 1e-6 * sizes.max()
    if len(sizes) == rows:
        return bool(responding[1:].any())
    # Rows are tokens here, and one sample may own many of them.
    return rows > 2 and float(responding.float().mean()) > 0.9


def _mixes(head: Activation, stems: list[Activation], rows: int) -> bool | None:
    axes = _axes(head.shape, rows)
    stems = [stem for stem in stems if len(_axes(stem.shape, rows)) == 1][:8]
    if len(axes) != 1 or not stems:
        return None
    inputs = [stem.edge for stem in stems]
    responses = torch.autograd.grad(
        [head.edge], inputs, [_poke(head, axes[0])], retain_graph=True, allow_unused=True
    )
    return any(
        _spreads(response, _axes(stem.shape, rows)[0], rows)
        for stem, response in zip(stems, responses, strict=True)
        if _is_per_sample(stem)
    )


def _is_per_sample(layer: Activation) -> bool:
    # A table of positions may happen to have as many rows as the batch.
    return not (len(layer.shape) == 2 and layer.edge.node.name() == "EmbeddingBackward0")


def _couples(loss: torch.Tensor, heads: list[Activation], rows: int) -> bool | None:
    """A loss that is a sum over samples has no second derivative across two of them."""
    heads = [head for head in heads if _axes(head.shape, rows) or len(head.shape) == 2][:4]
    if not heads or any(np.prod(head.shape) > 2**24 for head in heads):
        return None
    inputs = [head.edge for head in heads]
    slopes = torch.autograd.grad([loss], inputs, create_graph=True, allow_unused=True)
    for head, slope in zip(heads, slopes, strict=True):
        if slope is None or not slope.requires_grad:
            continue
        verdicts = []
        for axis in _axes(head.shape, rows) or [0]:
            responses = torch.autograd.grad(
                [slope], inputs, [_poke(head, axis)], retain_graph=True, allow_unused=True
            )
            alike = [r for r in responses if r is not None and r.shape[:2] == slope.shape[:2]]
            verdicts.append(any(_spreads(response, axis, rows) for response in alike))
        if all(verdicts):
            return True
    return False
