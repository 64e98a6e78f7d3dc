"""What happens when a traced function tests a symbolic size in Python.

Within Lumora, `==` and `hash` ask whether two indices are written alike, which is their identity. A
user's `size == 5` or `size in {1, 5}` asks for the value, and by identity would silently take the
wrong branch. So for a user's code the bounds decide, and it is an error if they do not.

Indices have these methods only while a trace runs. The compiler, which compares and hashes them
millions of times, then does so in C.
"""

import operator
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from numbers import Real
from types import FrameType
from typing import Any

from lumora.errors import ShapeError
from lumora.graph import recording
from lumora.graph.index import Affine, DataAffine, high, low

# These compare sizes only on behalf of their caller, as in `np.array_equal(x.shape, (5, 3))`.
_INTERMEDIARIES = sys.stdlib_module_names | {"numpy", "sympy", "torch"}
# The tables of interned objects drop their keys from `weakref`, above whatever code is running.
_OWN_PACKAGES = {"lumora", "weakref"}
_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_refuse_bool = Affine.__bool__
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class CheckedComparisons:
    """Wraps a trace. It is a class because `contextmanager` writes to the exceptions that pass."""

    _traces = 0  # In progress, in all threads.

    def __enter__(self) -> None:
        with _lock:
            CheckedComparisons._traces += 1
            for name, method in _METHODS.items() if self._traces == 1 else ():
                setattr(Affine, name, method)

    def __exit__(self, *_: object) -> None:
        with _lock:
            CheckedComparisons._traces -= 1
            for name in () if self._traces else _METHODS:
                if name == "__bool__":
                    setattr(Affine, name, _refuse_bool)
                else:
                    delattr(Affine, name)


@cache
def _package(module: str) -> str:
    return module.partition(".")[0]


def _user_line_in_trace() -> str:
    """`file:line` of the comparison if it is in a user's traced code, and otherwise empty."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (package := _package(frame.f_globals.get("__name__", ""))) not in _OWN_PACKAGES:
        if package not in _INTERMEDIARIES and recording.current.get() is not None:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _decide(size: Affine, name: str, other: Any, line: str) -> bool:
    tested, limit = (size - other, 0) if isinstance(other, Affine) else (size, other)
    values = [low(tested), high(tested)]
    if values[0] < limit < values[1] and limit == int(limit):
        values.append(limit)
    answers = {bool(getattr(operator, name)(x, limit)) for x in values}
    if len(answers) == 1:
        return answers.pop()
    advice = "compare lm.asarray(size), and choose with lm.where"
    if data := [x for x in (size, other) if isinstance(x, DataAffine)]:
        cause = f"{data[0]} depends on the data"
    else:
        cause = f"{size} is anything from {size.low} to {size.high} in this program"
        advice += ", or give its Dim buckets that decide the test"
    test = f"{size} {_SYMBOLS[name]} {other}"
    raise ShapeError(f"the size {cause}, so Python cannot test it in `{test}`: {advice} ({line})")


def _comparison(name: str) -> Callable[[Affine, Any], Any]:
    def method(size: Affine, other: Any) -> Any:
        if (line := _user_line_in_trace()) and isinstance(other, Affine | Real):
            return _decide(size, name, other, line)
        return NotImplemented  # Python then compares identities, or refuses to order them.

    return method


def _hash(size: Affine) -> int:
    if line := _user_line_in_trace():
        advice = "look for it in a tuple or a list, or use str(size) as the key"
        problem = "is known only at run time, so a set or a dictionary cannot hold or find it"
        raise ShapeError(f"the size {size} {problem}: {advice} ({line})")
    return object.__hash__(size)


def _bool(size: Affine) -> bool:
    return _decide(size, "ne", 0, line) if (line := _user_line_in_trace()) else _refuse_bool(size)


_METHODS: dict[str, Callable[..., Any]] = {f"__{name}__": _comparison(name) for name in _SYMBOLS}
_METHODS |= {"__hash__": _hash, "__bool__": _bool}
