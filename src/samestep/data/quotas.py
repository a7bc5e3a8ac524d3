"""How many samples each source gives in each stage, if all stages are known.

After every stage, each source's count is its share so far, rounded up or down. Checkpoints resume
into this choice, so it never changes.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from samestep.arguments import Integers
from samestep.data.mixer import WHOLE, Shares


def class_of(share: int) -> int:
    """Shares of one class are within a factor of 4."""
    return share.bit_length() // 2


_SLOTS = class_of(WHOLE) + 2


def quotas_of(stages: Sequence[Shares], lengths: Sequence[int]) -> list[Integers]:
    """For all but the last stage, which has no length.

    A sample that is earned over several stages is given in one of them. The parts that they earn
    fill every stage exactly, so a matching of whole samples can too. A stage has a slot for the
    samples that it completes in each class, and a last one for the rest. So each class of its
    sources begins it with next to no debt in all.
    """
    quotas = np.zeros((len(stages), len(stages[0])), np.int64)
    parts = [0] * (_SLOTS * len(stages))
    """For each slot, the sum of the parts."""
    shared: list[tuple[list[int], int | None]] = []
    """Each such sample's slots, and its source."""
    for source, shares in enumerate(zip(*stages, strict=True)):
        earned = 0
        slots: list[int] = []
        for nth, share in enumerate(shares):
            more = share * lengths[nth] if nth < len(lengths) else -earned % WHOLE
            if earned and earned + more >= WHOLE:
                shared.append(([*slots, slot := _SLOTS * nth + class_of(share)], source))
                parts[slot] += WHOLE - earned
                earned, slots, more = 0, [], earned + more - WHOLE
            quotas[nth, source], part = divmod(more, WHOLE)
            if part:
                slots.append(rest := _SLOTS * (nth + 1) - 1)
                parts[rest] += part
                earned += part
    for slot, part in enumerate(parts):
        # A class's room is rounded up, and a blank takes the place that is then too many.
        if over := part % WHOLE:
            rest = slot - slot % _SLOTS + _SLOTS - 1
            parts[rest] += over
            shared.append(([slot, rest], None))
    shared.sort(key=lambda sample: sample[0][-1])
    given = _matched([slots for slots, _ in shared], [-(-each // WHOLE) for each in parts])
    for slot, samples in enumerate(given):
        for sample in samples:
            if (owner := shared[sample][1]) is not None:
                quotas[slot // _SLOTS, owner] += 1
    return list(quotas[:-1])


def _matched(choices: list[list[int]], room: list[int]) -> list[list[int]]:
    """Each slot's samples. Where a sample's slots are full, a chain of others moves aside."""
    given: list[list[int]] = [[] for _ in room]
    for sample, own in enumerate(choices):
        comes: dict[int, tuple[int, int | None]] = dict.fromkeys(own, (sample, None))
        """For each slot, the sample that would move there, and from where."""
        queue = deque(own)
        slot = next((each for each in own if len(given[each]) < room[each]), None)
        while slot is None:
            for other in given[full := queue.popleft()]:
                for each in choices[other]:
                    if each not in comes:
                        comes[each] = other, full
                        queue.append(each)
                        slot = each if len(given[each]) < room[each] else slot
        while slot is not None:
            moved, left = comes[slot]
            given[slot].append(moved)
            if left is not None:
                given[left].remove(moved)
            slot = left
    return given
