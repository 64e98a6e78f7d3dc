"""`lumora embed`: a vector for each text."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import note, write_json
from lumora.cli.text import lines, name_of
from lumora.errors import LumoraError
from lumora.storage import atomic_write

_PIECE = 2048  # Texts between two lines of progress.


def embed(
    name: options.ModelName,
    texts: Annotated[
        list[str] | None,
        Argument(metavar="[TEXT]...", help="The texts, or - for the lines of standard input."),
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Embed each line of this file.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write an .npy file in place of JSON."),
    ] = None,
    max_length: Annotated[
        int | None,
        Option(min=1, help="Cut texts to this many tokens, in place of the model's limit."),
    ] = None,
    truncate: Annotated[
        bool | None,
        Option(
            help="Cut a text that is over the limit, or refuse it. --max-length implies cutting."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = False,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Turn texts into vectors, and print them as a JSON list with one row for each."""
    if output is not None:
        _check_output(output, as_json)
    lines = _gather(texts or [], file)
    from lumora import models
    from lumora.models.encoder import too_long

    model = models.load_encoder(
        name, max_length=max_length, device=device, threads=threads, search=search
    )
    truncate = max_length is not None if truncate is None else truncate
    long_rows = [row for row, text in enumerate(lines) if model.is_cut(text)]
    if long_rows and not truncate:
        text, kind = lines[long_rows[0]], "text" if texts and texts != ["-"] else "line"
        tokens = f"{model.count_tokens(text):,}"
        problem = too_long(f"{kind} {long_rows[0] + 1}", text, tokens, model.max_length)
        others = f" ({len(long_rows):,} texts are over it)" * (len(long_rows) > 1)
        raise LumoraError(f"{problem}{others}: split it, or add --truncate to cut it")
    vectors = np.empty((len(lines), model.dimensions), np.float32)
    for start in range(0, len(lines), _PIECE):
        if start:
            note(f"[{start} of {len(lines)} texts]")
        vectors[start : start + _PIECE] = model.embed(
            lines[start : start + _PIECE], truncate=truncate
        )
    if not np.isfinite(vectors).all():
        raise LumoraError("the model gave values that are not finite: check its weight files")
    if cut := len(long_rows):
        note(f"[cut {cut} of {len(lines)} texts to {model.max_length} tokens: see --max-length]")
    if output is None:
        write_json(vectors.tolist())
        return
    with atomic_write(output.absolute()) as new, new.open("wb") as stream:
        np.save(stream, vectors)
    note(f"wrote {len(lines)} x {model.dimensions} to {output}")


def _check_output(path: Path, as_json: bool) -> None:
    if as_json:
        raise LumoraError("--json prints the vectors, and --output saves them: drop one")
    if path.suffix.lower() != ".npy" or path.is_dir():
        raise LumoraError(f"--output needs a file that ends in .npy, not {path}")


def _gather(texts: list[str], file: Path | None) -> list[str]:
    if (len(texts) > 1 and "-" in texts) or (texts and file is not None):
        raise LumoraError("give texts as arguments, in --file or on standard input: only one way")
    if texts and texts != ["-"]:
        return texts
    if not texts and file is None and sys.stdin.isatty():
        raise LumoraError("there is no text: give some, name a --file, or pipe lines in")
    path = None if file is None or str(file) == "-" else file.expanduser()
    found = list(lines(path))  # Blank lines count too, so that row n is line n.
    if not any(map(str.strip, found)):
        raise LumoraError(f"{name_of(path)} is empty: give one text on each line")
    return found
