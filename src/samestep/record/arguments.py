"""A digest of the script's arguments, which tells whether two runs were given the same options.

A digest of a short secret can be guessed, so free text never enters it: only the options' names,
their numbers, and those words that the script itself spells out, as it does its `choices`.
"""

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from samestep.config import flat_config
from samestep.record.code import is_users_file

_OF_THE_MACHINE = re.compile(
    r"(.*_)?(micro_?(batch|bs|tokens)(es|_size)?|accum(ulate|ulation)?(_steps)?|workers|n?gpus?)"
    r"|(use_|no_)?(cuda|amp|autocast|bf16|fp16|tf32|compile|ddp|fsdp|wandb|progress)"
    r"|(mixed_)?precision|(.*_)?dtype|distributed|threads|(master_)?port|verbose|quiet"
    r"|(local_|global_|node_)?rank|(run|exp|experiment|job)_?(name|id)|name|tags?|out|output"
    r"|(.*_)?(dir|directory|folder)|resume(_from.*)?|ckpt_path"
)
_SECRET = re.compile(
    r".*(secret|passw|passphrase|passcode|credential).*|(.*_)?(token|(api)?key|pass|pwd?|pin|auth)"
)
_OPTION = re.compile(r"(?:--|\+*(?=[\w.]+=))([A-Za-z][\w.-]*)(?:=(.*))?|-([A-Za-z]).*", re.DOTALL)
_NUMBER = re.compile(r"-?(\d{1,6}(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DIGITS = 4
"""So few that a right guess could not be told from many wrong ones."""


def is_left_out(name: str) -> bool:
    """Whether an option or a variable is named like a part of the layout, a place or a secret."""
    word = _last_word(name)
    is_of_layout = not flat_config({word: 1})
    return is_of_layout or bool(_OF_THE_MACHINE.fullmatch(word) or _SECRET.fullmatch(word))


def arguments_digest() -> str | None:
    """None if the arguments are a tool's, as under pytest or in a notebook."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    with suppress(OSError):
        if script and is_users_file(script):
            words = re.findall(r"""(?=["']([\w.-]+)["'])""", Path(script).read_text("latin-1"))
            options = sorted(_options(sys.argv[1:], {*words, "true", "false", "True", "False"}))
            return hashlib.sha256(repr(options).encode()).hexdigest()[:_DIGITS]
    return None


def _options(arguments: Sequence[str], words: set[str]) -> Iterator[list[str]]:
    """Each option's name, with its values."""
    found, is_secret = [[""]], False
    for argument in arguments:
        # A secret may look like an option.
        if not is_secret and (match := _OPTION.fullmatch(argument)):
            found.append([match[1] or match[3], *filter(None, [match[2]])])
            is_secret = not match[2] and bool(_SECRET.fullmatch(_last_word(found[-1][0])))
        else:
            found[-1].append(argument)
            is_secret = False
    for name, *values in found:
        own = [
            repr(float(each)) if _NUMBER.fullmatch(each) else each
            for value in values
            for each in value.strip("[]").split(",")
            if _NUMBER.fullmatch(each) or each in words
        ]
        if not is_left_out(name) and (own or (name and not values)):
            yield [name.replace("-", "_"), *own]


def _last_word(name: str) -> str:
    return name.rpartition(".")[2].lower().replace("-", "_")
