"""Records the source that Lumora generates for many programs, on every back end.

A refactor must leave it as it was. From the `tests` folder, before and after the change:

    python -m support.fingerprints FOLDER [PATTERN]

Then compare the two folders with `diff -r`. PATTERN selects by name, such as `kernels.*cuda`.
Nothing is built or run, so no GPU or other processor is needed.
"""

import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path

from support.fingerprint_programs import GROUPS

from lumora.backends import CpuBackend
from lumora.backends.cuda import CudaBackend
from lumora.backends.webgpu import WebGpuBackend
from lumora.backends.xla import backend as xla

PROCESSORS = {
    "avx2": "cc -march=haswell",
    "avx512": "cc -march=sapphirerapids",
    "neon": "aarch64-linux-gnu-gcc -march=armv8.2-a+dotprod",
}


class Recorder:
    """Stands in for the back ends' compilers and launchers, and keeps what they were given."""

    def __init__(self):
        self.texts, self.regions = [], {}
        for backend in (CpuBackend, CudaBackend, WebGpuBackend):
            backend.build = lambda _, sources: self.texts.extend(sources)
            backend.load = self.load
            backend.tile = self.noting_regions(backend.tile)
        CpuBackend.build_ahead = lambda _, sources: None
        print_module = xla.print_module
        xla.print_module = lambda *args: self.note(print_module(*args))

    def note(self, text):
        self.texts.append(text)
        return text

    def load(self, plan, binaries, scratch_bytes, memory, rehearse=False):
        self.note(json.dumps([plan, scratch_bytes]))
        return lambda *call: True

    def noting_regions(self, tile):
        def noted(backend, region, choose):
            self.regions.setdefault(region.key, (backend, region, type(choose), tile))
            return tile(backend, region, choose)

        return noted

    def other_schedules(self):
        """For each region: its options, and the source and cost under a random schedule."""
        for backend, region, chooser, tile in self.regions.values():
            rng, choose = random.Random(str(region)), chooser({})
            for _ in range(2):  # Some decisions appear only once others have changed.
                tile(backend, region, choose)
                choose = chooser({name: rng.choice(x) for name, x in choose.options.items()})
            program = tile(backend, region, choose)
            sizes = {size: size.high for size in region.sizes}
            cost = {k: f"{x:.6g}" for k, x in backend.features(program, sizes, True).items()}
            source = backend.print(backend.lower(program))
            yield f"{region}\n{choose.options}\n{cost}\n{source}"


def main(folder, pattern=""):
    recorder = Recorder()
    Path(folder).mkdir(parents=True, exist_ok=True)
    for group, (programs, targets, with_other_schedules) in GROUPS.items():
        for target in (x for x in targets if re.search(pattern, f"{group}.{x}")):
            os.environ["CC"] = PROCESSORS.get(target, "cc")
            with tempfile.TemporaryDirectory() as scratch:
                os.environ |= {"LUMORA_CACHE": f"{scratch}/cache", "LUMORA_SEARCH": "0"}
                device = "cpu" if target in PROCESSORS else target
                for name in programs(device, Path(scratch), recorder.note):
                    others = sorted(recorder.other_schedules()) if with_other_schedules else []
                    text = "\n\n".join([*recorder.texts, *others])
                    assert text, f"{name} generated nothing"
                    (Path(folder) / f"{group}.{target}.{name}").write_text(text, "utf-8")
                    recorder.texts, recorder.regions = [], {}


if __name__ == "__main__":
    main(*sys.argv[1:])
