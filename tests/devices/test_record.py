"""A run's record on the simulated accelerator."""

from tests.compare.test_record import assert_same_rows, rows_of
from tests.devices import test_simulated


def test_a_device_is_not_waited_for(ranks, tmp_path):
    [(_, waits)] = ranks(1, test_simulated.train, "fake", directory=tmp_path / "a")
    assert len(waits) == 1, waits
    ranks(1, test_simulated.train, "cpu", directory=tmp_path / "b")
    assert_same_rows(rows_of(tmp_path / "a"), rows_of(tmp_path / "b"))
