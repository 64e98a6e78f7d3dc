"""Feeds each parser damaged copies of a good input. It must accept one, or refuse it in words."""

import io
import json
import logging
import re
import signal
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random
from time import monotonic

import numpy as np
import torch
from support import onnx_text, tiny_gguf, tiny_speech
from support.tiff import tiff

import lumora as lm
from lumora import models, records, train
from lumora.formats import Port, read_safetensors
from lumora.models.finetuning.reading import read_dataset
from lumora.serve.errors import ApiError
from lumora.serve.forms import Form
from lumora.serve.worker.tensors import decode

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEADER_BYTES = 6000  # Past this, most formats hold only numbers.
TIME_LIMIT = 10  # Seconds for one input.
ODD_TOKENS = [b"null", b"true", b"-1", b"0", b"1", b"0.5", b"1e999", b"9" * 20, b'""', b"[]", b"{}"]
_TOKEN = re.compile(rb'"[^"]*"|-?\d+|\[[^][]*\]')


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(min(len(data), HEADER_BYTES) + 1), rng.randrange(8)
        tokens = list(_TOKEN.finditer(bytes(data[: 4 * HEADER_BYTES]))) if kind < 3 else []
        if tokens:
            old, other = rng.choices(tokens, k=2)
            new = rng.choice([other[0], rng.choice(ODD_TOKENS)])
            data[old.start() : old.end()] = new.ljust(len(old[0]))  # Offsets may stay right.
        elif kind < 6:
            new = rng.choice([rng.randbytes(1), b"\0", b"\1", b"\xff" * 4, b"\xff\xff\xff\x7f"])
            data[at : at + len(new)] = new
        else:
            data[at : rng.choice([at + 1, at + 9, len(data)])] = b""
    return bytes(data)


def mutated_member(data, rng):
    """A zip archive's checksums would hide its members from `mutated`."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(io.BytesIO(), "w") as new:
        chosen = rng.choice([x for x in old.namelist() if x.endswith(".json")])
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), rng) if name == chosen else old.read(name))
        buffer = new.fp
    return buffer.getvalue()


def good_inputs(folder):
    """By file name: its bytes, and a function that reads such a file."""
    tiny_gguf.save_gguf(folder / "good.gguf", types=["Q8_0"])
    program = torch.export.export(torch.nn.Sequential(torch.nn.Linear(3, 2)), (torch.ones(2, 3),))
    torch.export.save(program, folder / "good.pt2")
    body = "y = Conv <pads = [1, 1]> (x, w) z = Softmax <axis = 1> (y) out = Transpose (z)"
    graph = f"(float[1, 2, 5] x) => (float[?, ?, ?] out) {{ {body} }}"
    network = onnx_text.model(graph, w=onnx_text.normal(3, 2, 3)).SerializeToString()
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    lines = [{"messages": chat}, {"instruction": "Add", "output": "4"}, {"text": "Once"}]
    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [[1, 2.5]]}
    request = {"inputs": [tensor], "outputs": [{"name": "y"}], "parameters": {"binary_data": True}}
    ports, headers = {"x": Port(lm.float32, (1, 2))}, {"encoding": None, "json_size": None}
    form = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ntext\r\n--b--\r\n'
    checkpoint, sound = (FIXTURES / "checkpoint-v1.safetensors").read_bytes(), tiny_speech.chirp(1)

    def run_onnx(path):
        lm.onnx.load(path, device="reference")(np.ones((1, 2, 5), np.float32))

    def read_tensors(path):
        for stored in read_safetensors(path).tensors.values():
            stored.array()

    def read_pt2(path):
        lm.torch.to_exportable(path, device="reference")

    return {
        "a.safetensors": (
            checkpoint,
            read_tensors,
        ),
        "checkpoint": (checkpoint, train.load),
        "a.gguf": (
            (folder / "good.gguf").read_bytes(),
            lambda x: models.load(x, device="reference"),
        ),
        "a.pt2": ((folder / "good.pt2").read_bytes(), read_pt2),
        "a.onnx": (network, run_onnx),
        "records.json": ((FIXTURES / "records-v1.json").read_bytes(), records.import_),
        "a.jsonl": ("\n".join(map(json.dumps, lines)).encode(), read_dataset),
        "a.csv": (b'prompt,completion\n2 + 2 =," 4"\n"a ""b""",c\n', read_dataset),
        "request": (json.dumps(request).encode(), lambda x: decode(x.read_bytes(), headers, ports)),
        "form": (form, lambda x: Form(x.read_bytes(), "multipart/form-data; boundary=b")),
        "a.tiff": (tiff(np.arange(12).reshape(3, 4, 1), 12, 1), models.read_image),
        **{
            f"a.{kind}": (tiny_speech.encoded(sound[None], form=kind), models.read_audio)
            for kind in ("wav", "flac")
        },
    }


def parsers(first, seconds, *only):
    """It prints each kind of fault once, with its seed."""
    import lumora.torch  # noqa: F401

    def time_out(*_):
        raise KeyboardInterrupt  # No parser catches this.

    signal.signal(signal.SIGALRM, time_out)
    warnings.simplefilter("ignore")
    logging.disable()
    counts, faults, end = Counter(), set(), monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = {k: x for k, x in good_inputs(folder).items() if not only or k in only}
        for name, (data, read) in inputs.items():
            (folder / name).write_bytes(data)
            read(folder / name)
        spent = dict.fromkeys(inputs, 0.0)
        for seed in count(int(first)):
            if (began := monotonic()) > end:
                break
            name = min(spent, key=spent.get)
            (data, read), path = inputs[name], folder / name
            path.unlink()  # An earlier input may still be mapped.
            path.write_bytes((mutated_member if name == "a.pt2" else mutated)(data, Random(seed)))
            refusals = (lm.LumoraError, ApiError, *[ValueError] * (name == "a.safetensors"))
            signal.alarm(TIME_LIMIT)
            try:
                read(path)
            except refusals:
                pass
            except (Exception, KeyboardInterrupt) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (fault := (name, type(error), place.filename, place.lineno)) not in faults:
                    faults.add(fault)
                    where = f"{place.filename}:{place.lineno}"
                    print(f"{name}, seed {seed}: {error!r:.200} at {where}", flush=True)
            signal.alarm(0)
            counts[name] += 1
            spent[name] += monotonic() - began
    print(dict(counts), f"{len(faults)} kinds of fault")
    return bool(faults)
