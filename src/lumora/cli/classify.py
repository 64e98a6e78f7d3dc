"""`lumora classify`: prints the likeliest labels for each image."""

from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import write, write_json, write_table


def classify(
    name: options.ModelName,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="JPEG, PNG or other files.")],
    compiling: options.CompileOptions,
    top: Annotated[int, Option(min=1, help="How many labels to show.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each image.")] = False,
) -> None:
    """Classify images, and print the probability of each label."""
    from lumora import models

    # Reading the first file now reports a mistake before any download or compile.
    first_image = models.read_image(images[0])
    model = models.load_classifier(name, **vars(compiling))
    for index, path in enumerate(images):
        predictions = model.classify(first_image if index == 0 else path, top=top)
        if as_json:
            write_json({"image": path, "predictions": [p._asdict() for p in predictions]})
            continue
        if len(images) > 1:
            write(f"{path}\n" if index == 0 else f"\n{path}\n")
        write_table([[f"{p.probability:.1%}", p.label] for p in predictions], "><")
