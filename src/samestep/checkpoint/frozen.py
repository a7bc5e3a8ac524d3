"""Decides which weights a save need not write, because the last checkpoint's files hold them.

Version counters and `requires_grad` prove nothing, so every save compares the contents.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from samestep.checkpoint import digests, files, shards
from samestep.checkpoint.linking import FrozenFile, Group, Linker, names_in, recorded
from samestep.checkpoint.shards import Piece
from samestep.checkpoint.store import Checkpoint
from samestep.checkpoint.tree import dtype_named
from samestep.distributed.communicator import Communicator

# Less is not worth making checkpoints depend on one file.
_LEAST_BYTES, _LEAST_SHARE = 256 << 10, 0.05
# A tensor that changes has its whole group written again.
_GROUPS, _LEAST_GROUP_BYTES = 8, 4 << 20

Nodes = Mapping[str, Mapping[str, Any]]
"""By a stored tensor's name, its node in the state's tree."""


class Frozen:
    """Every rank must make the same calls of `follow`, `divide` and `note_written`."""

    def __init__(self) -> None:
        self._source = Path()
        """The checkpoint that has the files of the groups."""
        self._groups: list[Group] = []
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._stored: dict[str, bytes] | None = {}
        """The digests of this rank's pieces, as the groups hold them. None if not read yet."""
        self._seen: dict[str, bytes] | None = None
        """Those at the last save, or at the start."""

    def follow(self, checkpoint: Checkpoint) -> None:
        """Link to the files of the checkpoint that was loaded, whatever layout wrote them."""
        self._point_to(checkpoint.folder, recorded(checkpoint.manifest))
        self._stored = None

    def expect(self, content: files.Content) -> dict[str, Piece]:
        """The pieces that the next save will probably write. Any rank may call alone."""
        if self._seen is None:
            # So that the first save knows which of them change, as an average's do.
            self._seen = self._look(content, candidates(content.tree))
        return self.unlinked(content.pieces)

    def unlinked(self, pieces: Mapping[str, Piece]) -> dict[str, Piece]:
        linked = {name for group in self._groups for name in names_in(group)}
        return {name: piece for name, piece in pieces.items() if name not in linked}

    def divide(self, content: files.Content, comm: Communicator) -> tuple[files.Content, Linker]:
        """What this save must write, and what provides its files of frozen weights."""
        nodes = candidates(content.tree)
        now, before = self._look(content, nodes), self._seen or {}
        stored, self._seen = self._stored or {}, now
        steady = {n: _bytes(v) for n, v in nodes.items() if before.get(n) in (None, now.get(n))}
        are_same = [
            all(name in nodes and stored.get(name) == now.get(name) for name in names_in(group))
            for group in self._groups
        ]
        touched = [
            name
            for name, stamp in self._stamps.items()
            if comm.rank == 0 and (stamp is None or _stamp(self._source / name) != stamp)
        ]
        answers = comm.exchange("finding frozen weights", (steady, are_same, touched))
        all_steady, all_same, (touched, *_) = zip(*answers, strict=True)
        doubted = {n: file for group in self._groups for n, file in group.items() if n in touched}
        kept = [
            group
            for group, *same in zip(self._groups, *all_same, strict=True)
            if all(same) and not group.keys() & doubted.keys()
        ]
        linked = {name for group in kept for name in names_in(group)}
        fresh = {
            name: size
            for name, size in all_steady[0].items()
            if name not in linked and all(name in each for each in all_steady)
        }
        new = list(_grouped(fresh, sum(all_steady[0].values()) / _GROUPS))
        live = {name: (content.pieces[name], now[name]) for name in linked if name in now}
        pieces = {name: piece for name, piece in content.pieces.items() if name not in linked}
        return content._replace(pieces=pieces), Linker(self._source, kept, new, live, doubted)

    def note_written(self, folder: Path, linker: Linker) -> None:
        """Once the save that was last divided is in `folder`."""
        self._point_to(folder, linker.groups)
        self._stored = self._seen

    def _point_to(self, folder: Path, groups: list[Group]) -> None:
        self._source, self._groups = folder, groups
        self._stamps = {name: _stamp(folder / name) for group in groups for name in group}

    def _look(self, content: files.Content, nodes: Nodes) -> dict[str, bytes]:
        pieces = {name: content.pieces[name] for name in nodes if name in content.pieces}
        now = {name: piece.digest() for name, piece in pieces.items()}
        if self._stored is None:
            self._stored = {
                name: now[name]
                for group in self._groups
                for name in names_in(group) & pieces.keys()
                if self._holds(group, name, nodes[name]["shape"], pieces[name])
            }
        return now

    def _holds(self, group: Mapping[str, FrozenFile], name: str, shape: Any, piece: Piece) -> bool:
        """Whether loading from these files would give the piece."""
        regions = {self._source / n: f.regions[name] for n, f in group.items() if name in f.regions}
        if [
            max(each.stop for each in axis) for axis in zip(*regions.values(), strict=True)
        ] != shape:
            return False
        loaded = torch.empty(piece.values.shape, dtype=piece.values.dtype, device="cpu")
        with suppress(OSError, SafetensorError, LookupError, ValueError, RuntimeError):
            shards.read(regions, {name: piece._replace(values=loaded)})
            return digests.of_tensor(loaded) == digests.of_tensor(piece.values.cpu())
        return False


def candidates(tree: Mapping[str, Any]) -> Nodes:
    """The modules' tensors that no learner trains."""
    weights, trained = {}, set()
    for entry in tree.values():
        match entry:
            case {"model": dict(model), "frozen": list(frozen), "in_eval_mode": list()}:
                held = {
                    n for each in entry.get("optimizer_parameters", ()) for g in each for n in g
                }
                held -= set(frozen)
                for name, node in model.items():
                    if isinstance(node, dict) and "$tensor" in node and _bytes(node):
                        weights[node["$tensor"]] = node
                        trained |= {node["$tensor"]} if name in held else set()
    found = {name: node for name, node in weights.items() if name not in trained}
    least = max(_LEAST_BYTES, _LEAST_SHARE * sum(map(_bytes, weights.values())))
    return found if sum(map(_bytes, found.values())) >= least else {}


def _grouped(sizes: Mapping[str, int], enough: float) -> Iterator[list[str]]:
    if sum(sizes.values()) < _LEAST_BYTES:
        return
    group, total = [], 0
    for name, size in sizes.items():
        group.append(name)
        if (total := total + size) >= max(enough, _LEAST_GROUP_BYTES):
            yield group
            group, total = [], 0
    if group:
        yield group


def _bytes(node: Mapping[str, Any]) -> int:
    return int(math.prod(node["shape"]) * dtype_named(node["dtype"]).itemsize)


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
