"""How well a model predicts a text file of any length, read a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lumora.cli.text import pieces
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Model

_PIECE = 1 << 16  # Characters.


def check_text(path: Path) -> None:
    """Read the file through, so that a bad one is refused before any download or compile."""
    if not path.is_file():  # A pipe could not be read twice.
        raise LumoraError(f"there is no file {path}: give the path of a text file")
    if not sum(bool(piece.strip()) for piece in _pieces(path)):
        raise LumoraError(f"{path} is empty: give a file of text")


def perplexity(model: Model, path: Path, window: int) -> dict[str, Any]:
    """Each token is scored once, given those before it in its window."""
    opening = model.tokenizer.encode("")  # A BOS token, if the model expects one.
    ids = (
        token for piece in _pieces(path) for token in model.tokenizer.encode(piece)[len(opening) :]
    )
    nats, count = 0.0, 0
    for part in _windows(ids, opening, window):
        nats += float(model.surprise(part).sum())
        count += len(part) - 1
    if not count:
        raise LumoraError(f"{path} holds one token, which leaves none to predict: give more text")
    if not math.isfinite(nats):
        raise LumoraError("the model gave logits that are not finite: check its weight files")
    return {"perplexity": math.exp(nats / count), "tokens": count, "window": window}


def _windows(ids: Iterable[int], opening: list[int], size: int) -> Iterator[list[int]]:
    # With no BOS to open it, a window starts from the last token of the one before.
    ids = iter(ids)
    start = opening or list(islice(ids, 1))
    while fresh := list(islice(ids, size - len(start))):
        yield start + fresh
        start = opening or fresh[-1:]


def _pieces(path: Path) -> Iterator[str]:
    """The text, cut before spaces, where tokenizers cut too."""
    rest = ""
    for fresh in pieces(path, lambda file: file.read(_PIECE)):
        cut = len(fresh[: max(fresh.rfind(" "), 0)].rstrip()) if len(fresh) == _PIECE else 0
        yield rest + fresh[: cut or _PIECE]
        rest = fresh[cut or _PIECE :]
    yield rest
