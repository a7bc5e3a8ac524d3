"""What the trainers use of TRL's insides. tests/trl_adapter/test_compat.py pins it."""

from importlib.metadata import version
from typing import Any

from samestep.errors import InputError

# For each of these, it is known whether the loss is a mean over pairs.
PAIR_LOSSES = {
    "apo_down",
    "apo_zero",
    "bco_pair",
    "discopop",
    "exo_pair",
    "hinge",
    "ipo",
    "nca_pair",
    "robust",
    "sigmoid",
    "sigmoid_norm",
    "sppo_hard",
    "udpo",
}
TOKEN_LOSS, SORTING_LOSSES = "sft", {"aot", "aot_unpaired"}
SFT_LOSSES = {"nll", "dft"}
# What DPO reads from the model's output, for each token.
OUTPUTS, WEIGHTING_OUTPUT = ("log_probs", "entropy", "mean_logits", "is_top1"), "log_sum_sq_probs"
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")

DPO_LOSS_METHOD = "_compute_loss"
OF_BOTH = ("_metrics", "_total_train_tokens", "aux_loss_enabled")
OF_SFT = ("padding_free",)
OF_DPO = ("loss_types", "loss_weights", "use_weighting", "precompute_ref_logps", "ref_model")


def release() -> str:
    return f"TRL {version('trl')}"


def require_names(trainer: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if not hasattr(trainer, name):
            raise InputError(
                f"The trainer of {release()} has no `{name}`, which {type(trainer).__name__} needs "
                "to be exact. Install a version of TRL that docs/versions.md lists."
            )


def unlogged(trainer: Any) -> dict[str, Any]:
    return {"metrics": trainer._metrics["train"], "tokens": trainer._total_train_tokens}


def set_unlogged(trainer: Any, saved: dict[str, Any]) -> None:
    trainer._metrics["train"].clear()
    trainer._metrics["train"].update(saved["metrics"])
    trainer._total_train_tokens = saved["tokens"]


def tokens_seen(trainer: Any) -> int:
    return int(trainer._total_train_tokens)


def set_tokens_seen(trainer: Any, tokens: int) -> None:
    trainer._total_train_tokens = tokens
    trainer._metrics["train"]["num_tokens"] = [tokens]
