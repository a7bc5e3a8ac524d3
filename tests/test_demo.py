import re

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.demo import comparison


def demo(picture, *options):
    result = CliRunner().invoke(main, ["demo", "--steps=4", f"--picture={picture}", *options])
    assert result.exit_code == 0, result.output
    rows = re.findall(r"(usual loop|samestep) +(\dx\d+x\d) +([\d.]+) +(\S+)", result.output)
    return rows[:3], rows[3:]


def test_the_usual_loop_drifts_and_samestep_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    picture = tmp_path / "curves.png"
    usual, ours = demo(picture)
    assert [layout for _, layout, _, _ in ours] == ["1x32x1", "1x8x4", "2x4x4"]
    assert all(float(apart) < 1e-6 for *_, apart in ours[1:])
    assert all(float(apart) > 1e-3 for *_, apart in usual[1:])
    assert picture.read_bytes().startswith(b"\x89PNG")
    # With no accumulation and no dropout the usual loop is right, so it is the reference.
    monkeypatch.setattr(comparison, "LAYOUTS", comparison.LAYOUTS[:2])
    whole, _, *plain = (float(row[2]) for rows in demo(picture, "--dropout=0") for row in rows)
    assert plain == pytest.approx([whole] * 2, abs=1e-5)
    assert abs(float(ours[0][2]) - whole) > 1e-4


@pytest.mark.parametrize("picture", ["curves.txt", "absent/curves.png"])
def test_a_picture_that_cannot_be_saved_is_refused_before_training(tmp_path, picture):
    result = CliRunner().invoke(main, ["demo", f"--picture={tmp_path / picture}"])
    assert result.exit_code == 2
    assert "--picture" in result.output
