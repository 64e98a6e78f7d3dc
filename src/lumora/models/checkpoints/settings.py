"""A checkpoint's JSON files, read with errors that name the file and the setting."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lumora.errors import LumoraError

_MAX_COUNT = 1024  # Far more layers or experts than any model has.


def missing(path: Path) -> LumoraError:
    return LumoraError(f"{path} is missing: copy or download the whole model folder again")


def damaged(path: Path, cause: object) -> LumoraError:
    cause = " ".join(str(cause).split())
    remedy = "repair it, or delete it and fetch it again"
    return LumoraError(f"{path} is damaged or cut short ({cause}): {remedy}")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error


@dataclass(frozen=True)
class Settings:
    """One JSON object, with a checked reader for each type. A null setting counts as absent."""

    path: Path
    values: dict[str, Any]
    subject: str = "a model"  # What an error asks the user to choose instead.

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if not path.is_file():
            if optional:
                return cls(path, {})
            raise missing(path)
        values = read_json(path)
        if not isinstance(values, dict):
            raise damaged(path, "it holds no JSON object")
        return cls(path, values)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def with_defaults(self, **defaults: Any) -> Settings:
        """A copy with these values for the settings that are missing, but not for null ones."""
        return Settings(self.path, defaults | self.values)

    def with_values(self, **values: Any) -> Settings:
        return Settings(self.path, self.values | values)

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(name, default)
        expected = "a positive whole number" if minimum == 1 else f"a whole number from {minimum}"
        self.expect(type(value) is int and value >= minimum, name, expected)
        return int(value)

    def sizes(self, name: str, default: list[int]) -> list[int]:
        values = self.get(name, default)
        is_valid = isinstance(values, list) and all(type(x) is int and x > 0 for x in values)
        self.expect(is_valid and bool(values), name, "a list of positive whole numbers")
        return list(values)

    def count(self, name: str, default: int | None = None) -> int:
        """A number of layers or experts, bounded so that a damaged config cannot hang loading."""
        value = self.size(name, default)
        self.expect(value <= _MAX_COUNT, name, f"at most {_MAX_COUNT:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        self.expect(type(value) in (int, float) and 0 < value < math.inf, name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        self.expect(isinstance(value, bool), name, "true or false")
        return bool(value)

    def integers(self, name: str, expected: str = "a token id or a list of them") -> list[int]:
        """One integer or a list of them, as a list. It is empty if the setting is absent."""
        value = self.get(name, [])
        listed = value if isinstance(value, list) else [value]
        self.expect(all(type(x) is int for x in listed), name, expected)
        return listed

    def section(self, name: str) -> Settings:
        value = self.get(name, {})
        self.expect(isinstance(value, dict), name, "a JSON object")
        return Settings(self.path, value)

    def only(self, name: str, *implemented: Any) -> Any:
        """The value of a setting, which must be one of these. The first is its default."""
        value = self.get(name, implemented[0])
        if value not in implemented:
            choices = " or ".join(map(json.dumps, implemented))
            raise LumoraError(
                f"{self.path}: {name} = {self._shown(name)} is not implemented: "
                f"choose {self.subject} whose {name} is {choices}"
            )
        return value

    def refuse(self, *names: str) -> None:
        """Checks that none of these features is turned on: each is absent, false or empty."""
        for name in names:
            if self.get(name):
                self.only(name, False if self.get(name) is True else None)

    def expect(self, is_valid: bool, name: str, expected: str) -> None:
        if not is_valid:
            found = self._shown(name)
            raise LumoraError(f"{self.path}: {name} is {found}, but must be {expected}: correct it")

    def _shown(self, name: str) -> str:
        text = json.dumps(self.values[name]) if name in self.values else "missing"
        return text if len(text) <= 80 else f"{text[:77]}..."
