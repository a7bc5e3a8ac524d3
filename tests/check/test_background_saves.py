"""A checkpoint counts where it was asked for, however late another thread writes it."""

import pytest

from samestep.check.experiment import check
from samestep.check.layouts import parse_layouts

SCRIPT = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor

import torch

rows, accumulation, how, unit = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(72, 3), torch.randn(72, 1))
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
pool, may_write = ThreadPoolExecutor(1), threading.Event()
if accumulation == 1:
    may_write.set()


def write():
    may_write.wait()
    torch.save({}, "model.pt")


for seen, (x, y) in enumerate(torch.utils.data.DataLoader(data, rows), 1):
    ((model(x) - y).square().mean() / accumulation).backward()
    if seen % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
    if seen % (2 * accumulation if unit == "updates" else 2) == 0:
        pool.submit(write) if how == "pool" else threading.Thread(target=write).start()
may_write.set()
for thread in threading.enumerate() if how == "thread" else ():
    if thread is not threading.current_thread() and not thread.daemon:
        thread.join()
pool.shutdown()
"""


@pytest.mark.parametrize(
    ("words", "faults"),
    [("thread updates", []), ("pool updates", []), ("pool micro-batches", ["step-axis"])],
)
def test_a_late_write_changes_no_verdict(python, tmp_path, words, faults):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [python, "train.py", "{micro_batch}", "{accumulation}", *words.split()]
    result = check(command, parse_layouts("1x12x1,1x3x4"), cwd=tmp_path, growth=False)
    assert [finding.cause for finding in result.failures] == faults
    assert all(finding.where == "train.py:27" for finding in result.failures)
