"""What a tuning record must look like. Records from files are untrusted, so each is checked."""

from collections.abc import Callable
from typing import Any

# These limits are far above anything that the autotuner writes.
_MAX_ENTRIES = 1 << 14  # In one schedule or set of features. A whole program has many decisions.
_MAX_NAME_LENGTH = 200


def _is_name(x: Any) -> bool:
    return isinstance(x, str) and 0 < len(x) <= _MAX_NAME_LENGTH and x.isprintable()


def _is_amount(x: Any) -> bool:
    return type(x) in (int, float) and 0 <= x <= 1e18


def _is_time(x: Any) -> bool:
    return _is_amount(x) and x >= 1e-12


def _is_dict_of(x: Any, is_value: Callable[[Any], bool]) -> bool:
    if not isinstance(x, dict) or len(x) > _MAX_ENTRIES:
        return False
    return all(_is_name(name) and is_value(value) for name, value in x.items())


def _is_option(x: Any) -> bool:
    return x is None or x == "" or _is_name(x) or (isinstance(x, int) and abs(x) < 2**63)


def _are_features(x: Any) -> bool:
    # Every kernel is at least one wave of tiles, so no time that is predicted from these is zero.
    return _is_dict_of(x, _is_amount) and x.get("waves", 0) >= 1


_KEY_COLUMNS = {
    "region": ("a short string", _is_name),
    "machine": ("a short string", _is_name),
    "schedule": ("an object of integers and strings", lambda x: _is_dict_of(x, _is_option)),
}
# Each table's columns in order, with what a value must be: in words, and as a test.
COLUMNS: dict[str, dict[str, tuple[str, Callable[[Any], bool]]]] = {
    "winners": {
        **_KEY_COLUMNS,
        "seconds": ("a positive number", _is_time),
        **dict.fromkeys(
            ["error", "as_written", "spent"], ("a finite number, 0 or more", _is_amount)
        ),
    },
    "trials": {
        **_KEY_COLUMNS,
        "features": ("an object of counts, with its waves", _are_features),
        "seconds": ("a positive number or null", lambda x: x is None or _is_time(x)),
    },
}


def record_problem(table: str, record: Any, label: str = "record") -> str | None:
    """What is wrong with a record, which the message calls `label`. None if it is valid."""
    if not isinstance(record, dict):
        return f"{label} must be an object"
    for name, (expected, is_valid) in COLUMNS[table].items():
        if name not in record or not is_valid(record[name]):
            return f"{label}.{name} must be {expected}"
    return None
