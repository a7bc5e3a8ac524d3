"""Makes a checkpoint of any front end look like an older one."""

import json

import torch

from samestep.checkpoint.files import _checksum


def edit_records(folder, change):
    """Call `change` on what samestep has recorded in each checkpoint, and write that back."""
    for path in [*folder.rglob("manifest.json"), *folder.rglob("samestep_plan.json")]:
        change(record := json.loads(path.read_text()))
        if record.pop("checksum", None):
            record["checksum"] = _checksum(record)
        path.write_text(json.dumps(record))
    for path in folder.glob("*.ckpt"):
        change((saved := torch.load(path))["samestep"])
        torch.save(saved, path)
