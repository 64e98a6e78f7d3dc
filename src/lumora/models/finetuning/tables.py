"""Reading records from CSV and TSV: a header names the keys, and each row below it is a record."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import MAX_RECORD_CHARACTERS, TOO_LONG, errors_at, excerpt
from lumora.models.finetuning.json_records import parse_json
from lumora.models.finetuning.record_formats import matching_formats

_JSON_COLUMNS = ("messages", "conversations", "history", "tools", "functions")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_QUOTING = 'put a cell in double quotes if it holds the separator, a line break or "" for a quote'


class TableHeader(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_padded: bool  # A space follows each delimiter, as when a table is typed.


def find_header(lines: Sequence[str], delimiters: str) -> TableHeader | None:
    """The first line that names the columns of a record format, with any of these delimiters."""
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(lines, 1):
        if len(line) > csv.field_size_limit():
            return None
        for delimiter in delimiters:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            names = _column_names(next(reader, []))
            # Preference pairs are recognised so that the error can name them.
            has_format = matching_formats(names) or {"chosen", "rejected"} <= set(names)
            # A title is narrower than its table. Below an equally wide row, "text" is a value.
            width = 0 if line.startswith("sep=") else sum(map(bool, names))
            if has_format and width > widest[delimiter]:
                return TableHeader(number, names, delimiter, f"{delimiter} " in line)
            widest[delimiter] = max(widest[delimiter], width)
    return None


def table_rows(path: Path, lines: Iterable[str], header: TableHeader) -> Iterator[tuple[int, Any]]:
    """Each row that is not blank, with the number of the line on which it starts."""
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise LumoraError(f"{path} has two columns named {excerpt(name)}: keep one")
    below = islice(lines, header.line, None)
    reader = csv.reader(
        below, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True
    )
    while True:
        number = header.line + reader.line_num + 1
        with errors_at(path, number):
            cells = _read_row(reader)
            if cells is None:
                return
            # Tables that were concatenated keep the header of each.
            if not "".join(cells).strip() or _column_names(cells) == header.names:
                continue
            values = _row_record(cells, header.names)
        yield number, values


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").strip('"').lower() for cell in cells]


def _read_row(reader: Iterator[list[str]]) -> list[str] | None:
    # The limit belongs to the whole process, so it is raised only while a row is read.
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        cells = next(reader, None)
    except csv.Error as error:
        if "field limit" in str(error):
            raise LumoraError(f"{TOO_LONG}, or close its quotes") from error
        cause = str(error).replace("\t", "\\t")
        raise LumoraError(f"its quotes do not pair up ({cause}): {_QUOTING}") from error
    finally:
        csv.field_size_limit(previous)
    if cells and sum(map(len, cells)) > MAX_RECORD_CHARACTERS:
        raise LumoraError(TOO_LONG)
    return cells


def _row_record(cells: list[str], names: list[str]) -> dict[str, Any]:
    width = max(number for number, name in enumerate(names, 1) if name)
    # A row of another width is most often a cell that was split at a separator or a line break.
    if len(cells) < width or "".join(cells[width:]).strip():
        raise LumoraError(f"the header has {width} cells, and this row {len(cells)}: {_QUOTING}")
    values: dict[str, Any] = {names[i] or f"column {i + 1}": cells[i] for i in range(width)}
    pair = ("prompt", "completion")
    holds_messages = all(_LIST_OF_MESSAGES.match(values.get(name, "")) for name in pair)
    json_columns = _JSON_COLUMNS + pair if holds_messages else _JSON_COLUMNS
    for name in json_columns:
        if name in values:
            remedy = f'write "{name}" with json.dumps, or save the data as JSON Lines'
            values[name] = parse_json(values[name], remedy) if values[name].strip() else None
    for name in ("label", "kto_tag"):
        if values.get(name, "").strip().lower() == "false":
            values[name] = False
    return values
