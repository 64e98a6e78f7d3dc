"""Reading a file of training data: detecting its format, and parsing and checking every record."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import (
    MAX_RECORD_CHARACTERS,
    SURROGATE,
    ChatExample,
    Dataset,
    Text,
    errors_at,
    excerpt,
    list_first,
)
from lumora.models.finetuning.json_records import json_items, json_lines
from lumora.models.finetuning.record_formats import FORMAT_NAMES, parse_record
from lumora.models.finetuning.tables import TableHeader, find_header, table_rows

_HEAD_LINES = 20  # A table's header is looked for in this many non-blank lines.
_MAX_LISTED_KEYS = 20
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_START = re.compile(r"""(\[\s*)*\{\s*["']|\[\s*\]\s*$""")
_SAVE_AS_CSV = 'save the sheet as "CSV UTF-8"'
# The first bytes of each format that is not read, with its name and the remedy.
_OTHER_FORMATS = {
    b"PAR1": "a Parquet file: convert it, as with pandas.read_parquet(...).to_json(..., "
    'orient="records", lines=True)',
    b"ARROW1": "an Arrow file: convert it to JSON Lines, as with Dataset.to_json",
    b"\xff\xff\xff\xff": "an Arrow file: convert it to JSON Lines, as with Dataset.to_json",
    b"\x1f\x8b": "compressed with gzip: unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: unpack it with unzstd",
    b"\xfd7zXZ": "compressed with xz: unpack it with unxz",
    **{b"BZh%d1AY&SY" % n: "compressed with bzip2: unpack it with bunzip2" for n in range(1, 10)},
    b"\xd0\xcf\x11\xe0": f"an Excel workbook or another Office file: {_SAVE_AS_CSV}",
    b"%PDF-": "a PDF file: save its text in a .txt file",
    b"SQLite format 3\0": "an SQLite database: export the table as CSV",
}
_ZIP_FORMATS = {
    ".xlsx": f"an Excel workbook: {_SAVE_AS_CSV}",
    ".xlsm": f"an Excel workbook: {_SAVE_AS_CSV}",
    ".ods": "an OpenDocument spreadsheet: save the sheet as CSV, in UTF-8",
    ".docx": "a Word document: save it as plain text, in UTF-8",
}


class _NotUnicodeError(Exception):
    """Holds a line number. Not a `LumoraError`, or `errors_at` would add a second number."""


def read_dataset(path: Path) -> Dataset:
    """JSON is recognised by its content, and a table by its header. Plain text needs its suffix."""
    with open_lines(path) as rest:
        head = _read_head(rest)
        lines, suffix = chain(head, rest), path.suffix.lower()
        start = "".join(head).replace("\ufeff", "").lstrip()
        if not start:
            raise _empty_error(path)
        if not _JSON_START.match(start):
            if header := _find_table_header(path, head):
                return _read_table(path, head, lines, header)
            if suffix in _TEXT_SUFFIXES:
                return Dataset(path, _document_parts(lines), "line", [], is_document=True)
            if not start.startswith(("{", "[")) and suffix not in (".json", ".jsonl", ".ndjson"):
                raise LumoraError(
                    f"{path} is neither JSON nor a table that names its columns: if it is plain "
                    f"text, end its name in .txt; if it is a table, name the columns {FORMAT_NAMES}"
                )
        # A brace alone starts objects that are printed over several lines, as jq does.
        if start.startswith("[") or start.partition("\n")[0].strip() == "{":
            return _parse_records(path, json_items(path, "".join(lines)), "item")
        return _parse_records(path, json_lines(path, lines), "line")


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    """The file's decoded lines, read once, as it may be a pipe. Overlong lines come in pieces."""
    try:
        with path.open("rb") as raw:
            _refuse_other_formats(path, raw.peek(16))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # Bad bytes are let through as surrogates, so that their line can be named.
            with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
                yield _valid_lines(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""))
    except _NotUnicodeError as error:
        raise LumoraError(
            f"{path}, line {error}: it is not valid UTF-8: convert the file, as with iconv, "
            f"or in Excel {_SAVE_AS_CSV}"
        ) from error
    except OSError as error:
        raise LumoraError(
            f"cannot read {path} ({error.strerror}): give a JSONL, JSON, CSV, TSV or text file"
        ) from error
    except UnicodeError as error:
        raise LumoraError(f"{path} is not valid {encoding}: save it as UTF-8") from error


def _valid_lines(lines: Iterable[str]) -> Iterator[str]:
    number = 1
    for line in lines:
        if SURROGATE.search(line):
            raise _NotUnicodeError(number)
        if line.endswith("\n"):
            number += 1
        yield line


def _refuse_other_formats(path: Path, start: bytes) -> None:
    zip_format = _ZIP_FORMATS.get(path.suffix.lower(), "a ZIP archive: unpack it")
    for magic, description in (_OTHER_FORMATS | {b"PK\x03\x04": zip_format}).items():
        if start.startswith(magic):
            raise LumoraError(f"{path} is {description}")


def _read_head(lines: Iterator[str]) -> list[str]:
    head, non_blank = [], 0
    for line in lines:
        head.append(line)
        if not line.isspace():
            non_blank += 1
        if non_blank == _HEAD_LINES:
            break
    return head


def _find_table_header(path: Path, head: list[str]) -> TableHeader | None:
    suffix = path.suffix.lower()
    # With one column, only the file's suffix says which delimiter the table has.
    header = find_header(head, ",;\t|" if suffix == ".csv" else "\t,;|")
    if suffix not in _TABLE_SUFFIXES:
        # Excel saves "Unicode Text" as a table named .txt, but prose may hold the word "text".
        is_prose = header and suffix in _TEXT_SUFFIXES and "text" in header.names
        return None if header and is_prose and header.delimiter != "\t" else header
    if header is None:
        first = next(line for line in head if line.strip()).strip()
        raise LumoraError(
            f"{path} is a table that starts with {excerpt(first)}: in a header row, name its "
            f"columns {FORMAT_NAMES}"
        )
    return header


def _read_table(path: Path, head: list[str], lines: Iterable[str], header: TableHeader) -> Dataset:
    dataset = _parse_records(path, table_rows(path, lines, header), "line")
    above = enumerate(head[: header.line - 1], 1)
    # "sep=;" is not a title: it tells Excel the delimiter.
    titles = [n for n, line in above if line.strip(' ,;|"\t\n') and not line.startswith("sep=")]
    dataset.warnings[:0] = dataset.report(titles, "above the header left out")
    return dataset


def _document_parts(lines: Iterable[str]) -> dict[int, ChatExample | Text]:
    """The text as records of whole lines, each about as long as the limit for one record."""
    parts: dict[int, list[str]] = {1: []}
    first, length = 1, 0
    for number, line in enumerate(lines, 1):
        if length >= MAX_RECORD_CHARACTERS:
            first, length = number, 0
        parts.setdefault(first, []).append(line.lstrip("\ufeff"))
        length += len(line)
    return {number: Text("", "".join(part).strip("\n")) for number, part in parts.items()}


def _parse_records(path: Path, values: Iterable[tuple[int, Any]], unit: str) -> Dataset:
    dataset, unused, became_chats = Dataset(path, {}, unit, []), set[str](), []
    for number, value in values:
        with errors_at(path, number, unit):
            parsed = parse_record(value)
        dataset.records[number] = parsed.record
        unused |= parsed.unused
        if parsed.became_chat:
            became_chats.append(number)
    if not dataset.records:
        raise _empty_error(path)
    if unused:
        keys = list_first([excerpt(key) for key in sorted(unused)], _MAX_LISTED_KEYS)
        dataset.warnings.append(f"{path}: these keys are not trained on: {keys}")
    if any(isinstance(record, Text) for record in dataset.records.values()):
        description = "with a system message put in the chat template, unlike the other strings"
        dataset.warnings.extend(dataset.report(became_chats, description))
    return dataset


def _empty_error(path: Path) -> LumoraError:
    return LumoraError(f"{path} is empty: give records with {FORMAT_NAMES}")
