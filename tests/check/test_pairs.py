"""Each faulty script has exactly its faults, and each repaired one has none."""

import re
import sys

import pytest
import torch

from samestep.check.diagnose.conclude import conclude
from samestep.check.experiment import check
from samestep.check.findings import FAULTS
from samestep.check.layouts import parse_layouts

from .pairs import ALL, LIVE, ONE, PAIRS, SCRIPTS, TWO, command
from .recordings import load, stored_pairs

# A comment marks the line at which a cause must be reported: `# cause`, or `# cause: variation`.
OTHER_MARKS = {"mean-of-means": "the loss", "clip-order": "the clip", "logged-value": "the log"}
# Advice may use a word only about a script whose text has the thing.
NEEDS = {
    "scheduler": "lr_scheduler",
    "sampler": "Sampler|lightning|Trainer",
    "GradScaler|unscale": "GradScaler",
    "DDP": "DistributedDataParallel|lightning|ccelerate|Trainer",
    "padding|padded": "pad_sequence|Sampler|lightning|ccelerate|resize",
    "evaluat|validat": "eval|validat",
    "BatchNorm": "BatchNorm",
}


def run(python, words, layouts, folder, **options):
    options.setdefault("growth", False)
    return check(command(python, words), parse_layouts(layouts), cwd=folder, **options)


def stored(words, layouts):
    return conclude(load(words, layouts), words, ())


def marked_lines(words, cause):
    script, *variations = words.split()
    found = {}
    for number, line in enumerate((SCRIPTS / f"{script}.py").read_text().splitlines(), 1):
        mark, _, variation = line.partition("  # ")[2].partition(": ")
        if cause in mark.split() or mark == OTHER_MARKS.get(cause):
            found[variation] = f"{script}.py:{number}"
    return [found[name] for name in (*variations, "") if name in found][:1]


def assert_right(result, words, faults):
    assert {finding.cause for finding in result.failures} == set(faults.split())
    printed = [finding for finding in result.findings if finding.cause == "printed-value"]
    if words.startswith("carried"):
        assert bool(printed) == ("print-last" in words)
    source = (SCRIPTS / f"{words.split()[0]}.py").read_text()
    for finding in (*result.failures, *printed):
        if finding.value != "val/loss":  # `# the log` marks the training loss.
            assert marked_lines(words, finding.cause) in ([], [finding.where])
        advice = finding.fix.partition(" With samestep")[0]
        for word, thing in NEEDS.items():
            assert not re.search(word, advice) or re.search(thing, source), advice
    if "blocks" in words:  # It has no loader and an order of its own, and the verdict says so.
        assert "Gradients could not be compared on 2x3x2" in result.verdict
    elif not faults:
        assert all(result.compared.values()), "a pass must rest on gradients that were compared"


@pytest.mark.parametrize(("words", "layouts", "faults"), stored_pairs())
def test_faults_are_named_in_a_stored_recording(words, layouts, faults):
    assert_right(stored(words, layouts), words, faults)


@pytest.mark.parametrize(
    ("words", "layouts", "faults"),
    [pytest.param(*pair, marks=() if pair[:2] in LIVE else pytest.mark.soak) for pair in PAIRS],
)
def test_faults_are_named_in_a_run(python, tmp_path, words, layouts, faults):
    assert_right(run(python, words, layouts, tmp_path), words, faults)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("words", "layouts", "faults"), stored_pairs()[::3])
def test_the_counts_of_a_report_agree(words, layouts, faults):
    result = stored(words, layouts)
    assert result.verdict.startswith(f"{len(result.failures) or 'No'} fault")
    for layout, compared in result.compared.items():
        pattern = rf"gradients of (\d+) of {result.steps} updates on {layout}"
        left_out = re.findall(pattern, " ".join(result.unchecked))
        assert compared + sum(map(int, left_out)) == result.steps


@pytest.mark.parametrize(
    ("words", "layouts", "fix"),
    [
        ("carried rate-by-batch few-batches print-last", ONE, "from the number of updates"),
        ("tagger own-count eager-schedule no-set-epoch", ONE, "Step the scheduler once"),
        ("carried divided-again bar print-last", ONE, "Remove this factor"),
        ("carried own-split", TWO, "the same seed on every rank"),
        ("documents whole-stream", ONE, "get_worker_info().id"),
        ("tokens fp16 overflow always-tick no-unscale one-order", ONE, "scaler.unscale_"),
    ],
)
def test_the_fix_fits_the_script(words, layouts, fix):
    assert any(fix in finding.fix for finding in stored(words, layouts).failures)


def test_every_fault_has_a_stored_recording():
    assert {cause for _, _, faults in stored_pairs() for cause in faults.split()} == set(FAULTS)


def test_a_report_says_what_stood_in_and_what_was_not_checked():
    result = stored("on_gpus", TWO)
    assert "ran on the CPU and gloo" in result.controls[0]
    assert "A resume" in " ".join(result.unchecked)
    assert "gloo" not in " ".join(stored("tagger", ALL).controls)
    unjudged = stored("tables masked blocks", TWO).unchecked
    assert any("The gradients of" in text and "no DataLoader" in text for text in unjudged)


@pytest.mark.soak
def test_a_cold_interpreter_finds_the_same(tmp_path):
    result = run(sys.executable, "tagger own-count one-seed", ALL, tmp_path)
    assert {finding.cause for finding in result.failures} == {"mean-of-means", "shared-rng"}


def test_the_evidence_gives_the_true_ratio_of_weights(python, tmp_path):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(48, 10, generator=generator)
    labels = (inputs[:, :4] + torch.randn(48, 4, generator=generator)).argmax(1)
    counts = torch.tensor([1.0, 5.0, 0.3, 2.0])[labels[:12]].view(4, 3).sum(1)

    result = run(python, "classifier stream class-weights", ONE, tmp_path, steps=1)

    [finding] = result.failures
    heavy, ratio, light = re.search(
        r"micro-batch (\d) weighed ([\d.]+) times one of micro-batch (\d)", finding.evidence
    ).groups()
    assert float(ratio) == pytest.approx(float(counts.max() / counts.min()), rel=5e-3)
    assert (counts[int(heavy) - 1], counts[int(light) - 1]) == (counts.min(), counts.max())
    assert result.steps == 1
    assert any("end of the first epoch" in text for text in result.unchecked)


def test_noise_is_noted_and_rounding_is_measured_by_dtype(python, tmp_path):
    full = run(python, "classifier drop unseeded data-parallel", ONE, tmp_path, growth=True)
    half = stored("classifier bf16", ALL)

    notes = {finding.cause: finding for finding in full.findings}
    assert set(notes) == {"random-noise", "unseeded", "data-parallel", "rounding"}
    assert "times as far per update" in notes["rounding"].evidence
    assert "Dropout was off." in full.controls
    assert {finding.cause for finding in half.findings} == {"device-precision", "rounding"}
    assert 1e-8 < full.floor < 1e-6
    assert 2e-4 < half.floor < 2e-2


def test_one_layout_says_what_it_cannot_see():
    result = stored("carried print-last", "1x3x4")
    assert any("needs a comparison" in text for text in result.unchecked)
    assert any("several processes" in text for text in result.unchecked)
