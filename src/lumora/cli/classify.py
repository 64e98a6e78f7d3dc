"""`lumora classify`: the likeliest labels for each picture."""

from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import write, write_json, write_table


def classify(
    name: options.ModelName,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="JPEG, PNG or other files.")],
    top: Annotated[int, Option(min=1, help="How many labels to show.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each image.")] = False,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Name what is in pictures, with the probability of each label."""
    from lumora import models

    # A mistake in the first file is refused before any download or compile.
    first = models.read_image(images[0])
    model = models.load_classifier(name, device=device, threads=threads, search=search)
    for place, path in enumerate(images):
        found = model.classify(path if place else first, top=top)
        if as_json:
            write_json({"image": path, "predictions": [x._asdict() for x in found]})
            continue
        if len(images) > 1:
            write(f"\n{path}\n" if place else f"{path}\n")
        write_table([[f"{x.probability:.1%}", x.label] for x in found], "><")
