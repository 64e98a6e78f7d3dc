"""`lumora rerank`: sorts documents by their relevance to a query."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import write_json, write_table
from lumora.cli.text import (
    MaxLength,
    Truncate,
    check_lengths,
    one_line,
    read_texts,
    should_truncate,
)


def rerank(
    name: options.ModelName,
    query: Annotated[str, Argument(metavar="QUERY", help="What the documents should answer.")],
    compiling: options.CompileOptions,
    texts: Annotated[
        list[str] | None, Argument(metavar="[DOCUMENT]...", help="Texts, or - for standard input.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Each line is a document.")
    ] = None,
    top: Annotated[int | None, Option(min=1, help="How many documents to show.")] = None,
    max_length: MaxLength = None,
    truncate: Truncate = None,
    as_json: options.Json = False,
) -> None:
    """Sort documents by relevance to a query, and print each one's score and index."""
    documents, noun = read_texts(texts or [], file)
    from lumora import models

    model = models.load_text_classifier(name, max_length=max_length, **vars(compiling))
    counts = [model.count_tokens((query, document)) for document in documents]
    truncate = should_truncate(truncate, max_length)
    check_lengths(documents, f"the query with {noun}", counts, model.max_length, truncate)
    ranked = model.rerank(query, documents, top_n=top, truncate=truncate)
    if as_json:
        return write_json({"results": [x._asdict() for x in ranked]})
    write_table([[f"{x.score:.4f}", str(x.index), one_line(x.document)] for x in ranked], ">><")
