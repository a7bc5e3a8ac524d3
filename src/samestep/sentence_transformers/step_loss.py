"""A sentence-transformers loss in the form that the engine takes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self, cast

import torch
from sentence_transformers import SentenceTransformerTrainer
from torch import Tensor, nn

from samestep.data.batches import to_device
from samestep.errors import InputError
from samestep.losses.terms import Joint, Loss, Mean
from samestep.modules.snapshot import Snapshot
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved, seed_all
from samestep.sentence_transformers import compat, kinds
from samestep.sentence_transformers.columns import collated, first_rows
from samestep.sentence_transformers.replay import EMBEDDING, Features, Replay, refuse
from samestep.transformers.compat import replaced

_TRIAL_ROWS = 4


class _Call(NamedTuple):
    encoder: nn.Module
    column: int
    has_graph: bool


class StepLoss:
    """The loss of one dataset. Making it tries the loss on a few samples, and leaves no trace.

    `wrapped` is what runs the trainer's model: itself, or its compiled or DDP form.
    """

    @classmethod
    def of(cls, trainer: Any, dataset: Any, wrapped: nn.Module) -> Self:
        try:
            return cls(trainer, dataset, wrapped, _TRIAL_ROWS)
        except InputError:
            raise
        except (RuntimeError, IndexError, ValueError):  # It may take the hardest five negatives.
            return cls(trainer, dataset, wrapped, trainer.get_total_train_batch_size(trainer.args))

    def __init__(self, trainer: Any, dataset: Any, wrapped: nn.Module, samples: int) -> None:
        batch, loss = collated(trainer, first_rows(dataset, samples)), trainer.loss
        loss = loss[batch["dataset_name"]] if isinstance(loss, dict) else loss
        kinds.refuse_unsupported(loss)
        if getattr(loss, "model", trainer.model) is not trainer.model:
            trainer.override_model_in_loss(loss, trainer.model)
        self.components: list[tuple[int, dict[str, Tensor]]] = []
        """The rows and the parts of each call, if the loss returns a dict."""
        self._trainer = trainer
        self._loss: nn.Module = loss
        self._wrapped = trainer.model
        columns, labels = trainer.collect_features(batch)
        self._has_labels = labels is not None
        self._replay = Replay(loss, trainer.model, columns)
        self._own_parts = [part for part in self._replay.parts if not kinds.is_encoder(part)]
        has_buffers = any(list(part.buffers(recurse=False)) for part in self._own_parts)
        self._may_keep_state = has_buffers or not self._replay.is_theirs
        self._calls: list[_Call] = []
        self._before: Snapshot | None = None
        self._forwards = {encoder: encoder.forward for encoder in self._replay.encoders}
        self._guided = {p.guide: p for p in self._replay.parts if getattr(p, "must_retokenize", 0)}
        self._find_calls(to_device(batch, trainer.args.device))
        rows = self._require_stock_value(batch)
        self.is_joint = not (kinds.is_per_sample(loss) and self._is_mean(rows))
        self._wrapped = wrapped

    @property
    def for_engine(self) -> Loss:
        return Joint(self.encode, self.combine) if self.is_joint else self.mean

    def encode(self, batch: Any) -> list[Tensor]:
        """The embeddings that the loss will ask for, and then the labels."""
        columns, labels = self._trainer.collect_features(batch)
        rows = []
        for encoder, column, has_graph in self._calls:
            run = self._wrapped if encoder is self._trainer.model else encoder
            with torch.set_grad_enabled(has_graph and torch.is_grad_enabled()):
                rows.append(run(self._features_for(encoder, columns[column]))[EMBEDDING])
        return [*rows, labels] if self._has_labels else rows

    def combine(self, *rows: Tensor) -> Tensor:
        if self._trainer.model.training and self._may_keep_state:
            self.undo()
            self._before = self._snapshot()
        returned = self._returned(rows)
        if isinstance(returned, Mapping):
            self.components.append((len(rows[0]), {k: v.detach() for k, v in returned.items()}))
        return _total(returned)

    def mean(self, batch: Any) -> Mean:
        """For a loss that couples no samples, and so needs no second pass."""
        rows = self.encode(batch)
        return Mean.from_mean(self._returned(rows), self._count(rows))

    def begin_step(self) -> None:
        self.components, self._before = [], None

    def undo(self) -> None:
        """A step may be repeated or skipped, and a loss may keep state, such as a queue."""
        if self._before:
            self._before.restore()

    def _returned(self, rows: Any) -> Any:
        left = list(zip(self._calls, rows, strict=False))

        def embed(encoder: nn.Module, column: int) -> Any:
            for nth, (call, _) in enumerate(left):
                has_enough = call.has_graph or not torch.is_grad_enabled()
                if call.encoder is encoder and call.column == column and has_enough:
                    return left.pop(nth)[1]
            return refuse(self._loss, "calls its encoders in other ways than it did at the start")

        return self._replay(embed, rows[-1].detach() if self._has_labels else None)

    def _count(self, rows: Any) -> Any:
        function = getattr(self._loss, "loss_fct", None)
        if isinstance(function, nn.CrossEntropyLoss) and not rows[-1].is_floating_point():
            return (rows[-1] != function.ignore_index).sum()
        return len(rows[0])

    def _features_for(self, encoder: Any, column: Features) -> Features:
        """A copy, since a model adds its outputs. A guide may have a vocabulary of its own."""
        if encoder not in self._guided:
            return dict(column)
        tokens = column["input_ids"]
        if "cu_seq_lens_q" in column:
            tokens = tokens[0].split(column["cu_seq_lens_q"].diff().tolist())
        texts = self._guided[encoder].tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return dict(to_device(encoder.preprocess(texts), encoder.device))

    def _find_calls(self, batch: Any) -> None:
        columns, labels = self._trainer.collect_features(batch)

        def embed(encoder: nn.Module, column: int) -> Tensor:
            self._calls.append(_Call(encoder, column, torch.is_grad_enabled()))
            with torch.no_grad():
                output = self._forwards[encoder](self._features_for(encoder, columns[column]))
            rows: Tensor = output[EMBEDDING].clone().requires_grad_()
            return rows

        with self._trying(), torch.enable_grad():
            self._replay(embed, labels)
        if not self._calls:
            refuse(self._loss, "calls no SentenceTransformer")

    def _require_stock_value(self, batch: Any) -> list[Tensor]:
        """Returns the batch's rows."""
        trainer, device = self._trainer, self._trainer.args.device
        with self._trying():
            rows = self.encode(to_device(batch, device))
            ours = float(_total(self._returned(rows)))
        with self._trying(), self._replay.alone(), ExitStack() as undo:
            undo.enter_context(replaced(trainer, "track_loss_components", lambda _: None))
            # Equal shapes give equal bits, which a loss with a threshold needs.
            for part in filter(kinds.is_cached, self._replay.parts):
                undo.enter_context(replaced(part, "mini_batch_size", len(rows[0])))
                undo.enter_context(replaced(part, "mini_batch_num_tokens", None))
            stock: Any = SentenceTransformerTrainer.compute_loss
            theirs = float(stock(trainer, trainer.model, to_device(batch, device)))
        if not _is_close(ours, theirs, rows[0].dtype):
            raise InputError(
                f"On a few samples, the trainer of {compat.VERSION} gets {theirs:.6g} from "
                f"{type(self._loss).__name__}, but the sentence embeddings alone give {ours:.6g}, "
                "so the step's loss would be wrong. If the loss is that library's, install another "
                "version. If it is yours, let it use only embeddings and labels."
            )
        return rows

    def _is_mean(self, rows: list[Tensor]) -> bool:
        """Whether this version's loss is the mean over samples that it is taken for."""
        if len(rows[0]) < 2:
            return False
        pieces = [rows, [each[:1] for each in rows], [each[1:] for each in rows]]
        with self._trying():
            counts = [float(self._count(piece)) for piece in pieces]
            whole, first, rest = (
                n and n * float(self._returned(p)) for n, p in zip(counts, pieces, strict=True)
            )
        return _is_close(first + rest, whole, rows[0].dtype)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """With no dropout in the encoders, and the same draws in the loss each time."""
        with preserved(), ExitStack() as undo, self._snapshot() as before, torch.no_grad():
            undo.callback(before.restore)
            for encoder in self._replay.encoders:
                for child in encoder.children():
                    child.eval()
            seed_all(0)
            yield

    def _snapshot(self) -> Snapshot:
        own = [
            parameter for part in self._own_parts for parameter in part.parameters(recurse=False)
        ]
        return Snapshot(Modules([self._loss, self._trainer.model]), (), own, thorough=True)


def _total(returned: Any) -> Tensor:
    return cast(Tensor, sum(returned.values()) if isinstance(returned, Mapping) else returned)


def _is_close(first: float, second: float, dtype: torch.dtype) -> bool:
    share = max(1e-4, 4 * torch.finfo(dtype).eps)
    pair = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    return torch.allclose(pair[0], pair[1], rtol=share, atol=share / 100, equal_nan=True)
