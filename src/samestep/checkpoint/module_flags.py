"""Which parameters are frozen, and which modules are in eval mode. No state dict holds either."""

from collections.abc import Mapping

from torch import nn

from samestep.modules.wrappers import plain_name

Flags = Mapping[str, list[str]]


def trained(model: nn.Module) -> dict[str, bool]:
    return {plain_name(model, name): p.requires_grad for name, p in model.named_parameters()}


def modes(model: nn.Module) -> dict[str, bool]:
    # A wrapper has the plain name of what it wraps, which comes later and so has the say.
    return {plain_name(model, name): module.training for name, module in model.named_modules()}


def module_flags(model: nn.Module) -> dict[str, list[str]]:
    return {
        "frozen": [name for name, is_trained in trained(model).items() if not is_trained],
        "in_eval_mode": [name for name, is_training in modes(model).items() if not is_training],
    }


def set_module_flags(model: nn.Module, saved: Flags) -> None:
    frozen, in_eval_mode = set(saved["frozen"]), set(saved["in_eval_mode"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(model, name) not in frozen)
    for name, module in model.named_modules():
        module.training = plain_name(model, name) not in in_eval_mode


def flag_differences(model: nn.Module, saved: Flags) -> list[str]:
    found = []
    for flag, names in module_flags(model).items():
        old, new = set(saved[flag]), set(names)
        for changed, was in ((sorted(old - new), "was"), (sorted(new - old), "was not")):
            if changed:
                others = f" (and {len(changed) - 1} more)" if changed[1:] else ""
                found.append(
                    f"`{changed[0] or 'the model'}`{others} {was} {flag.replace('_', ' ')}"
                )
    return found
