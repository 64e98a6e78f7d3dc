"""`lumora embed`: computes an embedding vector for each text."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import note, write_json
from lumora.cli.text import read_lines
from lumora.errors import LumoraError
from lumora.storage import atomic_write

_TEXTS_PER_PROGRESS_LINE = 2048


def embed(
    name: options.ModelName,
    compiling: options.CompileOptions,
    texts: Annotated[
        list[str] | None, Argument(metavar="[TEXT]...", help="Texts, or - for standard input.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Embed each line of this file.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write an .npy file, not JSON.")
    ] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="Token limit, instead of the model's. Implies --truncate.")
    ] = None,
    truncate: Annotated[bool | None, Option(help="Cut a long text, or reject it.")] = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """Turn texts into vectors, and print them as a JSON list with one row for each."""
    if output and as_json:
        raise LumoraError("--json prints the vectors, and --output saves them: drop one")
    if output and (output.suffix.lower() != ".npy" or output.is_dir()):
        raise LumoraError(f"--output needs a file that ends in .npy, not {output}")
    inputs, noun = _read_inputs(texts or [], file)
    from lumora import models

    model = models.load_encoder(name, max_length=max_length, **vars(compiling))
    if truncate is None:
        truncate = max_length is not None
    long_rows = [row for row, text in enumerate(inputs) if model.is_cut(text)]
    if long_rows and not truncate:
        text = inputs[long_rows[0]]
        tokens = f"{model.count_tokens(text):,}"
        problem = models.too_long(f"{noun} {long_rows[0] + 1}", text, tokens, model.max_length)
        others = f" ({len(long_rows):,} texts are over it)" if len(long_rows) > 1 else ""
        raise LumoraError(f"{problem}{others}: split it, or add --truncate to cut it")
    vectors = np.empty((len(inputs), model.dimensions), np.float32)
    for start in range(0, len(inputs), _TEXTS_PER_PROGRESS_LINE):
        if start:
            note(f"[{start} of {len(inputs)} texts]")
        rows = slice(start, start + _TEXTS_PER_PROGRESS_LINE)
        vectors[rows] = model.embed(inputs[rows], truncate=truncate)
    if not np.isfinite(vectors).all():
        raise LumoraError("the model gave values that are not finite: check its weight files")
    if cut := len(long_rows):
        note(f"[cut {cut} of {len(inputs)} texts to {model.max_length} tokens: see --max-length]")
    if output is None:
        return write_json(vectors.tolist())
    with atomic_write(output.absolute()) as temporary, temporary.open("wb") as stream:
        np.save(stream, vectors)
    note(f"wrote {len(inputs)} x {model.dimensions} to {output}")


def _read_inputs(texts: list[str], file: Path | None) -> tuple[list[str], str]:
    """Return the texts to embed, and what an error message should call one of them."""
    if (len(texts) > 1 and "-" in texts) or (texts and file is not None):
        raise LumoraError("give texts as arguments, in --file or on standard input: only one way")
    if texts and texts != ["-"]:
        return texts, "text"
    if not texts and file is None and sys.stdin.isatty():
        raise LumoraError("there is no text: give some, name a --file, or pipe lines in")
    path = None if file is None or str(file) == "-" else file.expanduser()
    lines = list(read_lines(path))  # Blank lines are kept, so that row n is line n.
    if not any(map(str.strip, lines)):
        raise LumoraError(f"{path or 'standard input'} is empty: give one text on each line")
    return lines, "line"
