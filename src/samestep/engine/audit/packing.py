"""Whether packed samples see each other, or their filling counts."""

from samestep.data.pack import Form
from samestep.engine.audit.cuts import beyond_rounding
from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import Rows
from samestep.engine.findings import COUPLED, PADDING, Finding

_FILLING = 2
_SEPARATION = (
    "Give the model `position_ids`, `use_cache=False` and no `attention_mask`: transformers keeps "
    "packed samples apart only then. Many model families never do, such as those with recurrent "
    "or convolutional layers; for those, pad and leave out `packed`. In a model of your own, end "
    "attention where `position_ids` is 0, and take the positions from it."
)


def with_packing(probe: Probe, rows: Rows, found: list[Finding], definition: str) -> list[Finding]:
    """`found` is what the cuts of `rows` came to, each piece in a single row."""
    packing = probe.packer.packing
    assert packing is not None
    # Noise that is not held still differs in rows of another shape.
    takes_forms = packing.is_ours and not probe.measure(rows, Trial()).is_free
    # A sample alone has no neighbour, which could be the cause too.
    alone, filled = [rows[-1:]], Trial(form=Form(filling=_FILLING))
    may_fill = takes_forms and packing.may_fill
    if may_fill and beyond_rounding(probe, (alone, Trial()), (alone, filled)):
        return [_filling(definition)]
    if not (takes_forms and packing.has_rows):
        is_coupled = any(each.outcome in (COUPLED, PADDING) for each in found)
        return [_seeing(definition, "or its loss couples them")] if is_coupled else found
    # Some kernels keep samples apart only in a batch of one row.
    pair, apart = rows[:2], Trial(form=Form(per_row=1))
    in_two_rows = ([pair] * 2, Trial()), ([pair * 2], Trial(form=Form(per_row=2)))
    if beyond_rounding(probe, ([rows], Trial()), ([rows], apart)) or (
        not any(each.is_fault for each in found) and beyond_rounding(probe, *in_two_rows)
    ):
        return [_seeing(definition, "so the run would not be the padded one")]
    return found


def _filling(definition: str) -> Finding:
    return Finding(
        PADDING,
        f"the filling of its rows enters the loss ({definition}), so the run would depend on the "
        "layout. Count only the labels that are not -100, and use a causal model: in others, the "
        "samples see the filling.",
        step_is="packed",
    )


def _seeing(definition: str, effect: str) -> Finding:
    return Finding(
        COUPLED,
        f"samples that share a row see each other ({definition}), {effect}. {_SEPARATION}",
        step_is="packed",
    )
