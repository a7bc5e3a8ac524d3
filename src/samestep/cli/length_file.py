"""Reads each sample's length from a table, a JSON list or a .npy array."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.cli.typed_numbers import count, number
from samestep.errors import InputError

_LENGTHS = r"((n|num|seq|sequence|token|input)[ _-]?)?(lengths?|lens?|tokens)|token[ _-]?counts?"
_MISSING = r"n/?a|nan|null|none|inf(inity)?|missing"
_SUMMARY = r"(grand |sub)?(total|sum|mean|average)s?:?"
_DELIMITERS = "\t;,|"
_NO_TITLE = "If a title, a `sep=` line or a code fence stands above the data, remove that."
_FORMS = "Save one length a line, a CSV or TSV table, a JSON list or a .npy array."


def read_lengths(data: bytes, column: str | None = None) -> list[int]:
    """Every line becomes a length, is a header, comment or blank, or is named in an error."""
    try:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            lengths = _read_list(np.load(io.BytesIO(data)).tolist(), column)
        else:
            text = data.decode(json.detect_encoding(data), "replace")
            is_json = text.lstrip().startswith(("[", "{"))
            lengths = _read_list(json.loads(text), column) if is_json else _read_table(text, column)
    except InputError:
        raise
    except (ValueError, EOFError, RecursionError) as error:
        raise InputError(f"The file cannot be read ({error}). {_FORMS}") from error
    if not lengths:
        raise InputError(f"The file holds no lengths. {_FORMS}")
    return lengths


def _read_list(items: Any, column: str | None) -> list[int]:
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        raise InputError("The file is not a flat list. Save one number for each sample.")
    if column is not None:
        raise InputError("The file is a flat list with no columns. Leave out --column.")
    lengths: list[int] = []
    for item in items:
        try:
            lengths.append(count(str(item)))
        except InputError as error:
            raise InputError(f"Item {len(lengths) + 1}: {error}") from None
    return lengths


def _read_table(text: str, column: str | None) -> list[int]:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a zero byte, which is not text. Remove it, or export the data if "
            f"the file is a workbook or an archive. {_FORMS}"
        )
    rows = list(_rows(text))
    if not rows:
        return []
    line, first = rows[0]
    # A mistyped first length, such as `12o`, must not pass for a header.
    has_header = all(re.match(r"[^\W\d]|\ufffd|#$|$", cell) for cell in first)
    has_header &= any(first) and not any(_matches(_MISSING, cell) for cell in first)
    place, lengths = _choose_column(line, first, column), []
    for line, cells in rows[has_header:]:
        try:
            if any(cells[len(first) :]) or (len(cells) < len(first) and not has_header):
                raise InputError(f"{cells!r:.80} does not have the first row's columns. Mend it.")
            if len(cells) <= place or not cells[place]:
                raise InputError(f"{cells!r:.80} has no length. Mend or remove it.")
            lengths.append(count(cells[place]))
        except InputError as error:
            hint = "" if lengths else f" {_NO_TITLE}"
            raise InputError(f"Line {line}: {error}{hint}") from None
    if lengths and any(_matches(_SUMMARY, cell) for cell in rows[-1][1]):
        raise InputError(f"Line {line} looks like a summary, not a sample. Remove it.")
    return lengths


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers. The first sets the delimiter."""
    lines = io.StringIO(text, newline=None).readlines()
    first = next((each for each in lines if not re.fullmatch(r"\s*(#(?![\t;,|]).*)?\s*", each)), "")
    delimiter = max(_DELIMITERS, key=first.count)
    csv.field_size_limit(2**31 - 1)  # A table may hold each sample's whole text.
    # Strict, since a stray quote would otherwise swallow the lines after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            is_missing = lines[line - 1].strip() == '""'  # As pandas writes one in a lone column.
            if is_missing or (any(cells) and not _is_comment(cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} is not a row of a table ({error}). {_FORMS}") from None


def _is_comment(cells: list[str]) -> bool:
    """Unlike a spreadsheet's #N/A, or a row whose first cell happens to start with #."""
    if not cells[0].startswith("#") or re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cells[0]):
        return False
    return len(cells) == 1 or (cells[0] != "#" and all(number(cell) is None for cell in cells[1:]))


def _choose_column(line: int, first: list[str], column: str | None) -> int:
    name = re.escape(column) if column else _LENGTHS
    named = [place for place, cell in enumerate(first) if _matches(name, cell)]
    used = [place for place, cell in enumerate(first) if cell]
    if column and column.isdecimal():
        named = [int(column) - 1] if 1 <= int(column) <= len(first) else []
    if len(named) == 1:
        return named[0]
    if column is not None:
        problem = f"No one column is {column!r}"
    elif not used:
        return 0
    elif len(used) > 1:
        problem = "The file has several columns"
    elif _matches("id|idx|index", first[used[0]]):
        problem = "The only column seems to number the samples"
    else:
        return used[0]
    raise InputError(
        f"{problem}; line {line} holds {first!r:.200}. "
        "Give the lengths' column with --column, by its name or its number from 1. "
        f"{_NO_TITLE}"
    )


def _matches(pattern: str, cell: str) -> bool:
    return re.fullmatch(pattern, cell, re.IGNORECASE) is not None
