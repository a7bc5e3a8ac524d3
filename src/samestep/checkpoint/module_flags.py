"""Which parameters are frozen, and which modules are in eval mode. No state dict holds either."""

from collections.abc import Mapping

from torch import nn

from samestep.modules.wrappers import plain_name

Flags = Mapping[str, list[str]]


def module_flags(model: nn.Module) -> dict[str, list[str]]:
    parameters = {plain_name(model, name): p for name, p in model.named_parameters()}
    # A wrapper has the plain name of what it wraps, which comes later and so has the say.
    modules = {plain_name(model, name): module for name, module in model.named_modules()}
    return {
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "in_eval_mode": [name for name, module in modules.items() if not module.training],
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
