"""The result as JSON. These fields are promised; others may join them."""

import json

from ..findings import CheckResult

_FIELDS = ("cause", "severity", "layout", "also_on", "step", "where", "evidence", "fix", "accepted")


def to_json(result: CheckResult) -> str:
    document = {
        "format": 1,
        "findings": [{name: getattr(f, name) for name in _FIELDS} for f in result.findings],
        "controls": result.controls,
        "unchecked": result.unchecked,
    }
    return json.dumps(document, indent=2) + "\n"
