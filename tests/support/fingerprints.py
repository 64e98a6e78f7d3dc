"""A checksum of the kernels of many programs. A refactor leaves what this prints as it was.

From the `tests` folder: python -m support.fingerprints
"""

import hashlib
import os
import tempfile
from pathlib import Path

from support import tiny_families
from support.random_graphs import RandomProgram
from support.tiny_decoders import save_family
from support.tiny_llama import save_llama

import lumora as lm
from lumora import models


def reports(folder):
    for device in ("cpu", "cuda-emulator"):
        for program in map(RandomProgram, range(8 if device == "cpu" else 2)):
            compiled = lm.compile(program, device=device, dynamic=program.dynamic)
            yield f"seed {program.seed} on {device}", compiled.report(program.inputs)
    llama = save_llama(folder / "llama")
    for name, model in [
        ("llama", models.load(llama)),
        ("llama q4", models.load(llama, quantize="q4")),
        ("gpt2", models.load(save_family(folder / "gpt2", "gpt2"))),
    ]:
        yield from ((f"{name} {step}", report) for step, report in model.reports().items())
    for name in ("bert", "resnet", "diffusion"):
        getattr(tiny_families, f"save_{name}")(folder / name)
        yield name, models.load(folder / name).report()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"LUMORA_CACHE": f"{scratch}/cache", "LUMORA_SEARCH": "0"}
        for name, report in reports(Path(scratch)):
            text = "".join(kernel.source for kernel in report.kernels)
            print(hashlib.sha1(text.encode()).hexdigest(), f"{len(report.kernels):3}", name)
