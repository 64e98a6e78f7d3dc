"""Computes a model's perplexity on a text file of any length, which it reads in chunks."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lumora.cli.text import read_chunks
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Model

_CHUNK_CHARACTERS = 1 << 16


def check_text(path: Path) -> None:
    """Read the whole file once, so that a bad one is reported before any download or compile."""
    if not path.is_file():  # A pipe could not be read twice.
        raise LumoraError(f"there is no file {path}: give the path of a text file")
    if sum(len(chunk.strip()) for chunk in _chunks(path)) == 0:
        raise LumoraError(f"{path} is empty: give a file of text")


def perplexity(model: "Model", path: Path, window: int) -> dict[str, Any]:
    """Score each token once, given the tokens before it in its window."""
    bos = model.tokenizer.encode("")  # This is empty if the model expects no BOS token.
    ids = chain.from_iterable(model.tokenizer.encode(chunk)[len(bos) :] for chunk in _chunks(path))
    nats, count = 0.0, 0
    # Without a BOS token, a window starts with the last token of the window before.
    start = bos or list(islice(ids, 1))
    while scored := list(islice(ids, window - len(start))):
        nats += float(model.surprise(start + scored).sum())
        count += len(start + scored) - 1
        start = bos or scored[-1:]
    if not count:
        raise LumoraError(f"{path} holds one token, which leaves none to predict: give more text")
    if not math.isfinite(nats):
        raise LumoraError("the model gave logits that are not finite: check its weight files")
    return {"perplexity": math.exp(nats / count), "tokens": count, "window": window}


def _chunks(path: Path) -> Iterator[str]:
    """The text in chunks that end before white space, where a tokenizer would split it too."""
    rest = ""
    for chunk in read_chunks(path, lambda file: file.read(_CHUNK_CHARACTERS)):
        whole_words = chunk.rpartition(" ")[0].rstrip()
        end = len(whole_words) if whole_words and len(chunk) == _CHUNK_CHARACTERS else len(chunk)
        yield rest + chunk[:end]
        rest = chunk[end:]
    yield rest
