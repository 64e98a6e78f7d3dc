"""Draw pictures with a diffusion model in DDIM steps, and write them side by side as a PNG."""

import argparse
import math
import sys
from pathlib import Path

from PIL import Image

import lumora as lm
from lumora import models

SMALLEST_SIDE = 128  # Smaller pictures are enlarged, to be seen.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("samples.png"))
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the first picture")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--search", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if min(args.count, args.steps) < 1:
        parser.error("--count and --steps must be 1 or more")
    if args.output.suffix.lower() != ".png" or not args.output.parent.is_dir():
        parser.error(f"{args.output} must end in .png, and lie in a folder that exists")

    options = {"device": args.device, "search": args.search, "threads": args.threads}
    model = models.load_diffusion(args.model, **options)
    channels, height, width = model.shape
    if channels not in (1, 3):
        parser.error(f"{args.model} draws {channels} channels: choose a grey or an RGB model")
    columns = math.ceil(args.count**0.5)
    sheet = Image.new("RGB", (columns * width, math.ceil(args.count / columns) * height), "white")
    for i in range(args.count):
        (levels,) = model.sample(steps=args.steps, seed=args.seed + i)
        picture = Image.fromarray(levels if channels == 3 else levels[..., 0])
        sheet.paste(picture, (i % columns * width, i // columns * height))
        print(f"{i + 1} of {args.count}", file=sys.stderr, flush=True)
    zoom = max(SMALLEST_SIDE // width, 1)
    sheet = sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
    sheet.save(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (lm.LumoraError, OSError) as error:
        raise SystemExit(str(error)) from None
