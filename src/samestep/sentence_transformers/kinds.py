"""What is known of sentence-transformers' own losses, by their classes."""

from collections.abc import Iterator
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import nn

from samestep.errors import InputError
from samestep.sentence_transformers.compat import losses

GUIDED = (losses.GISTEmbedLoss, losses.CachedGISTEmbedLoss)

_CACHED = (losses.CachedMultipleNegativesRankingLoss, losses.CachedGISTEmbedLoss)
_REFUSED = {
    losses.AdaptiveLayerLoss: "the outputs of the model's inner layers",
    losses.DenoisingAutoEncoderLoss: "a decoder's pass over each text's tokens",
}
# Each is a plain mean over its samples, unless it holds a module or a function that is not.
_PER_SAMPLE = (
    *("ContrastiveLoss", "CosineSimilarityLoss", "DistillKLDivLoss", "EmbedDistillLoss"),
    *("MarginMSELoss", "MatryoshkaLoss", "MSELoss", "SoftmaxLoss", "TripletLoss"),
)
_PLAIN_MEANS = (nn.MSELoss, nn.L1Loss, nn.KLDivLoss, nn.BCEWithLogitsLoss, nn.CrossEntropyLoss)


def losses_of(trainer: Any) -> dict[str, nn.Module]:
    return trainer.loss if isinstance(trainer.loss, dict) else {"loss": trainer.loss}


def is_encoder(module: nn.Module) -> bool:
    return isinstance(module, SentenceTransformer)


def parts_of(loss: nn.Module) -> Iterator[nn.Module]:
    """The loss's modules, down to its encoders and with them."""
    yield loss
    for child in () if is_encoder(loss) else loss.children():
        yield from parts_of(child)


def is_theirs(value: Any) -> bool:
    """For a class or a function."""
    return str(getattr(value, "__module__", "")).startswith(("sentence_transformers.", "torch.nn."))


def is_cached(part: nn.Module) -> bool:
    """Whether it embeds its batch twice, in mini-batches, as a `Joint` does."""
    if isinstance(part, losses.MegaBatchMarginLoss):
        return hasattr(part, "calculate_loss") and getattr(part, "uses_gradient_cache", False)
    return any(isinstance(part, k) and type(part).forward is k.forward for k in _CACHED)


def is_per_sample(loss: nn.Module) -> bool:
    return all(_is_per_sample(part) for part in parts_of(loss) if not is_encoder(part))


def _is_per_sample(part: Any) -> bool:
    kind = type(part)
    if kind in _PLAIN_MEANS:
        return part.reduction.endswith("mean") and getattr(part, "weight", None) is None
    if kind in (nn.Identity, nn.Linear):
        return True
    functions = [value for name, value in vars(part).items() if callable(value)]
    return (
        is_theirs(kind)
        and kind.__name__ in _PER_SAMPLE
        and all(is_theirs(function) for function in functions)
        and getattr(part, "size_average", True)
        and getattr(part, "n_dims_per_step", 0) <= 0
    )


def refuse_unsupported(loss: nn.Module) -> None:
    for part in parts_of(loss):
        name = type(part).__name__
        for kind, needs in _REFUSED.items():
            if isinstance(part, kind):
                raise InputError(
                    f"{name} needs {needs}, but only sentence embeddings are kept for the whole "
                    "step. Choose another loss, or write this one for `samestep.Run`."
                )
        own = [each for each in parts_of(part) if not is_encoder(each)] if is_cached(part) else []
        if any(p.requires_grad for each in own for p in each.parameters(recurse=False)):
            raise InputError(
                f"{name} holds parameters of its own, whose gradient it would leave unscaled. Use "
                "its uncached form, which needs no more memory for the model here."
            )
