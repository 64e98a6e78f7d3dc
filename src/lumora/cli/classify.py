"""`lumora classify`: prints the likeliest labels for each text or image."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import write, write_json, write_table
from lumora.cli.text import (
    MaxLength,
    Truncate,
    check_lengths,
    one_line,
    read_texts,
    should_truncate,
)
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Prediction

_TEXTS_AT_ONCE = 2048  # Results are printed chunk by chunk, so a long file shows progress.


def classify(
    name: options.ModelName,
    compiling: options.CompileOptions,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="Texts or image files, or - for standard input."),
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Each line is an INPUT.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many labels to show.")] = 5,
    max_length: MaxLength = None,
    truncate: Truncate = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each input.")] = False,
) -> None:
    """Classify texts or images, and print the probability of each label."""
    inputs, noun = read_texts(arguments or [], file)
    from lumora import models

    if models.kind_of(name) is models.TextClassifier.kind:
        truncate = should_truncate(truncate, max_length)
        key, results = "text", _texts(name, compiling, inputs, noun, top, max_length, truncate)
    elif max_length is None and truncate is None:
        key, results = "image", _images(name, compiling, inputs, top)
    else:
        raise LumoraError(f"{name} is not a text classifier: drop --max-length and --truncate")
    for index, (given, predictions) in enumerate(zip(inputs, results, strict=True)):
        if as_json:
            write_json({key: given, "predictions": [p._asdict() for p in predictions]})
            continue
        if len(inputs) > 1:
            write("\n" * (index > 0) + f"{given if key == 'image' else one_line(given)}\n")
        write_table([[f"{p.probability:.1%}", p.label] for p in predictions], "><")


def _texts(
    name: str,
    compiling: options.CompileOptions,
    texts: list[str],
    noun: str,
    top: int,
    max_length: int | None,
    truncate: bool,
) -> Iterator[list["Prediction"]]:
    from lumora import models

    model = models.load_text_classifier(name, max_length=max_length, **vars(compiling))
    check_lengths(texts, noun, [*map(model.count_tokens, texts)], model.max_length, truncate)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from model.classify(texts[start : start + _TEXTS_AT_ONCE], top=top, truncate=truncate)


def _images(
    name: str, compiling: options.CompileOptions, paths: list[str], top: int
) -> Iterator[list["Prediction"]]:
    from lumora import models

    # Reading the first file now reports a mistake before the weights are downloaded or compiled.
    is_classifier = models.kind_of(name) is models.Classifier.kind
    first = models.read_image(paths[0]) if is_classifier else paths[0]
    model = models.load_classifier(name, **vars(compiling))
    for image in (first, *paths[1:]):
        yield model.classify(image, top=top)
