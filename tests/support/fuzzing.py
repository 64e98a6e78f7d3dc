"""Longer runs of the fuzzers than the tests make. From the `tests` folder:

python -m support.fuzzing programs FIRST_SEED SECONDS TARGET...
python -m support.fuzzing wide FIRST_SEED SECONDS TARGET...    (inputs of every magnitude)
python -m support.fuzzing algebra FIRST_SEED SECONDS TARGET...    (it counts each law's uses)
python -m support.fuzzing files CORPUS_FOLDER -max_total_time=SECONDS    (it needs atheris)
python -m support.fuzzing parsers FIRST_SEED SECONDS [FILE_NAME...]    (see `parser_fuzzing.py`)

Each program runs on the interpreter and in every extraction, against NumPy. The gradients of
`programs` are compared with PyTorch's. For half of the time, programs also run compiled on the
targets given. A target is a device, `aarch64` or `sanitizers`. Half get random schedules.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from random import Random

import numpy as np
import pytest

OUTSIDE = {"sanitizers": ("cc -fsanitize=address,undefined -fno-sanitize-recover=all", ())}


def programs(*arguments):
    from support.random_graphs import RandomProgram

    return _fuzz(RandomProgram, True, *arguments)


def wide(*arguments):
    from support.wide_programs import WideProgram

    return _fuzz(WideProgram, False, *arguments)


def algebra(*arguments):
    from support.random_algebra import AlgebraProgram

    return _fuzz(AlgebraProgram, False, *arguments)


def _fuzz(kind, with_gradients, first, seconds, *targets):
    start, counts, failed = time.monotonic(), Counter(), []
    spent = Counter(dict.fromkeys(targets, 0.0))
    for seed in itertools.count(int(first)):
        if (began := time.monotonic()) > start + float(seconds):
            break
        target = (
            min(spent, key=spent.get) if targets and spent.total() < (began - start) / 2 else None
        )
        try:
            counts.update(_check(kind(seed), target, with_gradients))
        except Exception as error:
            failed.append((seed, target))
            print(f"seed {seed}, {target}: {type(error).__name__}: {str(error)[:300]}", flush=True)
        if target:
            spent[target] += time.monotonic() - began
    print(dict(counts), f"{len(failed)} failed: {failed}")
    return bool(failed)


def _check(program, target, with_gradients):
    """Gives the name of each check as it passes."""
    from support import schedules
    from support.outside import ARM, launch_outside
    from support.stepwise import extractions

    seed = program.seed
    yield "programs"
    if hasattr(program, "check_rewrites"):
        yield from program.check_rewrites()
    else:
        problem = program.traced()
        for results in extractions(*problem):
            program.compare(results)
            yield "extractions"
    if with_gradients:
        from support.autograd import check_gradients

        if check_gradients(*problem, "reference", program.dynamic):
            yield "gradients"
    if not target:
        return
    outside = (OUTSIDE | {"aarch64": ARM}).get(target)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        if outside:
            launch_outside(patch, Path(folder), *outside)
        schedules.force(patch, schedules.at_random(seed) if seed % 2 else lambda x: x({}))
        program.check("cpu" if outside else target)
        yield target
        compiles_gradients = with_gradients and target == "cpu" and seed % 3 == 0
        if compiles_gradients and check_gradients(*problem, target, program.dynamic):
            yield "compiled gradients"


ODD_VALUES = [
    None,
    True,
    "",
    "n",
    [],
    {},
    [[]],
    -1,
    0,
    1,
    2,
    3,
    0.5,
    2**31,
    2**63,
    -(2**63),
    "bool",
    "int8",
]


def mutate(data, max_size, seed):
    """One part of the JSON is dropped, or is replaced by another part or by an odd value."""
    rng, places = Random(seed), []

    def visit(x):
        if not isinstance(x, dict | list):
            return
        for key in x if isinstance(x, dict) else range(len(x)):
            places.append((x, key))
            visit(x[key])

    try:
        visit(whole := json.loads(data[1:]))
        (x, key), (other, its) = rng.choices(places, k=2)
    except (ValueError, IndexError):
        return data
    x[key] = rng.choice([rng.choice(ODD_VALUES), json.loads(json.dumps(other[its]))])
    if rng.random() < 0.1:
        del x[key]
    return (data[:1] + json.dumps(whole).encode())[:max_size]


def files(corpus, *flags):
    """The input is a manifest. It gets a right checksum, or nothing past that would be reached."""
    import atheris

    with atheris.instrument_imports(include=["lumora"]):
        import lumora as lm
        from lumora.formats.archive import Archive, container
    from support.random_graphs import RandomProgram

    path, tensors = Path(os.environ["LUMORA_CACHE"], "fuzzed.lumora"), {}
    Path(corpus).mkdir(exist_ok=True)
    for seed in range(40):
        program = RandomProgram(seed, steps=5)
        marks = [
            {a: replace(x, buckets=()) for a, x in m.items()} for m in program.dynamic["inputs"]
        ]
        lm.export(lm.compile(program, dynamic={"inputs": marks}), path, program.inputs)
        tensors[seed] = {k: np.array(x) for k, x in container.read(path).items() if k != "checksum"}
        Path(corpus, str(seed)).write_bytes(bytes([seed]) + tensors[seed]["manifest"].tobytes())

    def is_quick(graph):
        sizes = (prod(getattr(n, "high", n) for n in x.shape) for x in graph.nodes(deep=True))
        lengths = (getattr(x.attr.length, "high", x.attr.length) for x in graph.leaves("scan"))
        return max([0, *sizes]) < 1 << 20 and max([0, *lengths]) < 100

    def load(data):
        try:
            json.loads(data[1:])
        except (ValueError, RecursionError):
            return
        manifest = {"manifest": np.frombuffer(data[1:], np.uint8)}
        container.write(path, tensors[data[0] % len(tensors)] | manifest)
        with suppress(lm.LumoraError):
            function = Archive(path).function(device="reference")
            if all(is_quick(x.graph) for x in function._variants):
                for sample in function.samples():
                    function.compiled(*sample)

    atheris.Setup([sys.argv[0], corpus, *flags], load, custom_mutator=mutate)
    atheris.Fuzz()


def parsers(*arguments):
    from support import parser_fuzzing

    return parser_fuzzing.parsers(*arguments)


FUZZERS = {x.__name__: x for x in (programs, wide, algebra, files, parsers)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"LUMORA_CACHE": cache, "LUMORA_SEARCH": "0"}
        sys.exit(FUZZERS[sys.argv[1]](*sys.argv[2:]))
