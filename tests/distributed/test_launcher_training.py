"""`launch` with real training: in a Jupyter kernel, and through an interrupt."""

import os
import signal
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import samestep as ss

NOTEBOOK = Path(__file__).parents[2] / "examples" / "q3_notebook.ipynb"

# After this, a forked child would hang in its first parallel operation.
USE_THREADS = """
import torch
torch.set_num_threads(2)
torch.ones(512, 512, requires_grad=True).matmul(torch.ones(512, 512)).sum().backward()
"""
FAIL = 'ss.launch(lambda: {}["no such" + " key"], processes=2)'


def shown(cell, stream):
    text = "".join(output.text for output in cell.outputs if output.get("name") == stream)
    return sorted(line for line in text.splitlines() if line.startswith("process"))


def test_q3_in_a_jupyter_kernel_on_two_processes(tmp_path, monkeypatch):
    # The kernel's spec runs whichever `python` comes first.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    failing = nbformat.v4.new_code_cell(FAIL, metadata={"tags": ["raises-exception"]})
    notebook.cells = [nbformat.v4.new_code_cell(USE_THREADS), *notebook.cells, failing]
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()

    _, _, stock, ours, failing = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert shown(stock, "stdout") == ["process 0: 9.167", "process 1: 25.667"]
    assert shown(ours, "stdout") == [f"process {rank}: val 22.667, train 22.667" for rank in (0, 1)]
    assert ours.outputs[-1].data["text/plain"] == "22.667"
    error = failing.outputs[-1]
    assert (error.ename, error.evalue) == ("KeyError", "'no such key'")
    assert '{}["no such" + " key"]' in "\n".join(error.traceback).split("direct cause")[0]


def test_an_interrupt_lets_the_run_finish_its_step_and_save(tmp_path):
    def train(interrupt_at):
        import time

        import torch

        model = torch.nn.Linear(1, 1).to(ss.device())
        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.01))
        plan = ss.Plan(5, batch_size=3, steps=100_000)
        options = {"state": {"net": learner}, "directory": tmp_path, "workers": 1}
        with ss.Run(plan, torch.ones(5, 1), **options) as run:
            for step in run:
                if step.number == interrupt_at and ss.is_main():
                    os.kill(os.getppid(), signal.SIGINT)
                step.log(train=step.update(learner, lambda x: ss.Mean(model(x).square())))
                time.sleep(0.01)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ss.launch(train, 3, processes=2)
    finally:
        signal.signal(signal.SIGINT, previous)
    steps = len((tmp_path / "metrics.jsonl").read_text().splitlines())
    assert 3 <= steps < 100_000
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == [f"step-{steps:08d}"]
