"""The observer reads bytecode, which changes with every Python. `make test-newest` runs this."""

import linecache
import sys

import pytest

from samestep.check.record import flow


@pytest.fixture(scope="module")
def places():
    found = {}

    def at(name):
        frame = sys._getframe(1)
        found[name] = frame.f_code, frame.f_lasti

    for epoch in range(2):
        for index in range(5):
            at("forward")
            if (index + 1) % 2 == 0:
                at("step")
            if index % 3 == 0 or epoch:
                at("either")
            if index % 4:
                continue
            at("not skipped")
        at("epoch's end")
    at("end")
    return found


def text(number):
    return number and linecache.getline(__file__, number).strip()


def test_the_test_that_led_to_a_call(places):
    assert {name: text(flow.remainder_test(*place)) for name, place in places.items()} == {
        "forward": None,
        "step": "if (index + 1) % 2 == 0:",
        "either": "if index % 3 == 0 or epoch:",
        "not skipped": "if index % 4:",
        "epoch's end": None,
        "end": None,
    }


def test_the_loop_around_a_call(places):
    loops = [text(flow.enclosing_loop(*places[name])) for name in ("step", "epoch's end", "end")]
    assert loops == ["for index in range(5):", "for epoch in range(2):", None]


def test_only_a_loop_leads_back(places):
    assert flow.can_return([places["epoch's end"]], [places["step"]])
    assert not flow.can_return([places["end"]], [places["step"]])
