"""Parses a `multipart/form-data` body, without copying the files in it."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from lumora.serve.errors import ApiError

_MAX_PARTS = 64
_MAX_TEXT_BYTES = 1 << 16


class Form:
    """`parts` has the values of each field, as views of the body."""

    def __init__(self, body: bytes, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(400, "the request must be multipart/form-data, as `curl -F` sends it")
        self.parts: dict[str, list[memoryview]] = {}
        self._header, self._name, self._is_complete = b"", "", False
        self._pieces: list[memoryview] = []
        callbacks: Any = {
            "on_header_field": self._add_to_header,
            "on_header_value": self._add_to_header,
            "on_header_end": self._end_header,
            "on_part_data": self._add_to_part,
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "_is_complete", True),
        }
        try:
            MultipartParser(options[b"boundary"], callbacks).write(body)
        except FormParserError as error:
            raise ApiError(400, f"the request is not a valid form: {error}") from error
        if not self._is_complete:
            raise ApiError(400, "the form is cut short: it lacks its closing boundary")

    def one(self, name: str) -> memoryview | None:
        if len(values := self.parts.get(name, [])) > 1:
            raise ApiError(400, f"{name} is given {len(values)} times: give it once", param=name)
        return values[0] if values else None

    def text(self, name: str) -> str:
        """The field's text, or "" if it is absent."""
        return _decoded(name, self.one(name) or memoryview(b""))

    def texts(self, name: str) -> list[str]:
        return [_decoded(name, value) for value in self.parts.get(name, [])]

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        header, self._header, name = self._header, b"", b"content-disposition"
        if header.lower().startswith(name):
            options = parse_options_header(header[len(name) :])[1]
            self._name = options.get(b"name", b"").decode(errors="replace")

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(memoryview(data)[start:end])

    def _end_part(self) -> None:
        if not self._name:
            raise ApiError(400, "a part of the form has no name")
        pieces, self._pieces = self._pieces, []
        value = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
        self.parts.setdefault(self._name, []).append(value)
        self._name = ""
        if sum(map(len, self.parts.values())) > _MAX_PARTS:
            raise ApiError(400, f"the form has over {_MAX_PARTS} parts")


def _decoded(name: str, value: memoryview) -> str:
    if len(value) > _MAX_TEXT_BYTES:
        raise ApiError(400, f"{name} has over {_MAX_TEXT_BYTES:,} bytes: shorten it", param=name)
    try:
        return str(value, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ApiError(400, f"{name} is not UTF-8: convert it, as with iconv", name) from error
