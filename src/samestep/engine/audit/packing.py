"""Whether packed samples train as they do when padded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from samestep.data.feed import CutStep
from samestep.data.layout import Layout
from samestep.data.pack import Form
from samestep.data.packing import WIDEST_BY_LONGEST
from samestep.engine.audit.cuts import beyond_rounding
from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.findings import COUPLED, PADDING, Finding
from samestep.errors import is_out_of_memory

_FILLING = 2
_MARGIN, _CHEAP_WIDTH, _FEW_TOKENS = 1.5, 512, 4
_SEPARATION = (
    "transformers keeps packed samples apart only if it is given `position_ids`, `use_cache=False` "
    "and no `attention_mask`, and in many model families never, nor under prompt tuning: for "
    "those, pad and leave out `packed`. In a model of your own, end attention where `position_ids` "
    "is 0, and take the positions from it."
)


def widest_row(step: CutStep, layout: Layout, *, has_margin: bool = False) -> int:
    """No row that samples of this step share is wider. A margin saves audits of later steps."""
    packing, lengths = layout.packing, step.samples.lengths
    if packing is None or lengths is None:
        return 0
    width = max(lengths[piece.positions].sum() for share in step.shares for piece in share)
    limits = [layout.micro_tokens] if layout.micro_tokens else []
    if packing.has_rows:
        width = min(width, WIDEST_BY_LONGEST * lengths.max())
        limits.append(packing.widest)
    if has_margin:
        # Samples of a few tokens show little, so they do not vouch for much wider rows.
        vouches = packing.has_rows and np.median(lengths) > _FEW_TOKENS
        width = max(_MARGIN * width, _CHEAP_WIDTH if vouches else 0)
    return int(min([width, *limits]))


def with_packing(
    probe: Probe, rows: Rows, found: list[Finding], width: int, definition: str
) -> list[Finding]:
    """`found` is what the cuts of `rows` came to, each piece in a single row."""
    packing, has_fault = probe.packer.packing, any(each.is_fault for each in found)
    assert packing is not None
    # Noise that is not held still differs in rows of another shape.
    is_held = not probe.measure(rows, Trial()).is_free
    # A sample with few targets, or none, would show nothing.
    telling = next(
        (n for n in reversed(rows) if probe.gradient([(n,)], Trial()).scale > 0), rows[-1]
    )
    alone: list[Rows] = [(telling,)]
    filled = Trial(form=Form(filling=_FILLING))
    may_fill = is_held and packing.is_ours and packing.may_fill
    if may_fill and beyond_rounding(probe, (alone, Trial()), (alone, filled)):
        return [_filling(definition)]
    has_rows = is_held and packing.has_rows
    if has_rows and beyond_rounding(probe, ([rows], Trial()), ([rows], Trial(form=Form(1)))):
        return [_seeing(definition, "so the run would not be the padded one")]
    if not has_rows and any(each.outcome in (COUPLED, PADDING) for each in found):
        return [_seeing(definition, "or its loss couples them")]
    if has_fault or not is_held:
        return found
    # Some kernels keep samples apart only in a batch of one row.
    if has_rows and _differs_in_copies(probe, telling, 4, Form(per_row=2)):
        return [_seeing(definition, "so the run would not be the padded one")]
    copies = max(2, width // probe.samples.length_of(telling))
    if _differs_in_copies(probe, telling, copies, Form(per_row=copies)):
        return [_seeing(definition, f"or follow their place in a row of up to {width:,} tokens")]
    return [_other_positions(definition)] if _has_own_positions(probe, telling) else found


def _differs_in_copies(probe: Probe, row: int, copies: int, form: Form) -> bool:
    apart: list[Rows] = [(row,)] * copies
    try:
        return beyond_rounding(probe, (apart, Trial()), ([(row,) * copies], Trial(form=form)))
    except Exception as error:
        if is_out_of_memory(error) and probe.state.modules.has_shards:
            raise
        return False  # A step with such rows would fail too.


def _has_own_positions(probe: Probe, row: int) -> bool:
    """Whether a model of transformers would number a sample's tokens otherwise, left to itself."""
    models = [each for each in probe.state.modules.all if hasattr(type(each), "save_pretrained")]
    if not models:
        return False
    given = probe.measure((row,), Trial())
    probe.state.restore()
    try:
        own = probe.run((row,), Trial(), modes=[_without_positions(models)])
    except Exception:
        return False  # It needs them.
    return not probe.agree(given, own) and probe.repeats((row,), Trial())


@contextmanager
def _without_positions(models: list[Any]) -> Iterator[None]:
    def drop(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {name: each for name, each in kwargs.items() if name != "position_ids"}

    with ExitStack() as undo:
        for model in models:
            undo.enter_context(model.register_forward_pre_hook(drop, with_kwargs=True))
        yield


def _filling(definition: str) -> Finding:
    return Finding(
        PADDING,
        f"the filling of its rows enters the loss ({definition}), so the run would depend on the "
        "layout. Count only the labels that are not -100. A model that is not causal, or that "
        "reads the width as NEFTune does, cannot be packed.",
        step_is="packed",
    )


def _seeing(definition: str, effect: str) -> Finding:
    return Finding(
        COUPLED,
        f"samples that share a row see each other ({definition}), {effect}. {_SEPARATION}",
        step_is="packed",
    )


def _other_positions(definition: str) -> Finding:
    return Finding(
        PADDING,
        f"its model is given other positions than it takes for padded rows ({definition}), so the "
        "run would not be the padded one. RoBERTa and its kin count from `pad_token_id + 1`: add "
        "that to `position_ids`, or pad and leave out `packed`.",
        step_is="packed",
    )
