"""`lumora embed`: computes an embedding vector for each text."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import note, write_json
from lumora.cli.text import MaxLength, Truncate, check_lengths, read_texts, should_truncate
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
    max_length: MaxLength = None,
    truncate: Truncate = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="One of the model's prompts, such as query.")
    ] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Put this before each text.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Shorten the vectors to this.")] = None,
    as_json: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """Turn texts into vectors, and print them as a JSON list with one row for each."""
    if output and as_json:
        raise LumoraError("--json prints the vectors, and --output saves them: drop one")
    if output and (output.suffix.lower() != ".npy" or output.is_dir()):
        raise LumoraError(f"--output needs a file that ends in .npy, not {output}")
    inputs, noun = read_texts(texts or [], file)
    from lumora import models

    model = models.load_encoder(name, max_length=max_length, **vars(compiling))
    model.check_dimensions(dimensions)
    truncate = should_truncate(truncate, max_length)
    chosen: dict[str, Any] = {"prompt_name": prompt_name, "prompt": prompt}
    counts = [model.count_tokens(text, **chosen) for text in inputs]
    check_lengths(inputs, noun, counts, model.max_length, truncate)
    vectors = np.empty((len(inputs), dimensions or model.dimensions), np.float32)
    for start in range(0, len(inputs), _TEXTS_PER_PROGRESS_LINE):
        if start:
            note(f"[{start} of {len(inputs)} texts]")
        rows = slice(start, start + _TEXTS_PER_PROGRESS_LINE)
        vectors[rows] = model.embed(
            inputs[rows], truncate=truncate, dimensions=dimensions, **chosen
        )
    if not np.isfinite(vectors).all():
        raise LumoraError("the model gave values that are not finite: check its weight files")
    if output is None:
        return write_json(vectors.tolist())
    with atomic_write(output.absolute()) as temporary, temporary.open("wb") as stream:
        np.save(stream, vectors)
    note(f"wrote {len(inputs)} x {vectors.shape[1]} to {output}")
