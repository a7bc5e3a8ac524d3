"""The result as text, verdict first."""

import re

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..findings import CheckResult, Finding

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def literal(text: str, style: str = "") -> Text:
    """Text from the script must be neither markup nor an escape sequence."""
    return Text(without_controls(text), style)


def _source(finding: Finding) -> list[Text]:
    lines = []
    for number, text in finding.source:
        blamed, width = finding.is_blamed(number), len(str(finding.source[-1][0]))
        line = literal(
            f"{'>' if blamed else ' '} {number:{width}} | {text}", "" if blamed else "dim"
        )
        line.no_wrap, line.overflow = True, "ellipsis"
        lines.append(line)
    return lines


def _finding(finding: Finding) -> RenderableType:
    fails = finding.severity == "fault" and not finding.accepted
    label = "accepted" if finding.accepted else finding.severity
    title = Text.assemble((f"{label}: {finding.cause}", "bold red" if fails else "bold"))
    if finding.where:
        title.append_text(literal(f" at {finding.where}", "cyan"))
    title.append(f" on {', '.join([finding.layout, *finding.also_on])}")
    body = [*_source(finding), literal(finding.evidence)]
    if finding.severity == "fault":
        body.append(Text.assemble(("Fix: ", "bold"), literal(finding.fix)))
    return Group(Text(), title, *(Padding(part, (0, 0, 0, 2), expand=False) for part in body))


def _list(title: str, items: list[str]) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(overflow="fold")
    for item in items:
        table.add_row("-", literal(item))
    return Group(Text(), Text(title, "bold"), table)


def show(result: CheckResult, console: Console) -> None:
    parts: list[RenderableType] = [
        Text(result.verdict, "bold red" if result.failures else "bold green"),
        *map(_finding, result.findings),
        _list("Controls", result.controls),
    ]
    if result.unchecked:
        parts.append(_list("Not checked", result.unchecked))
    with console.capture() as captured:
        console.print(Group(*parts))
    for line in captured.get().splitlines():
        console.file.write(line.rstrip() + "\n")
