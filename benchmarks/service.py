"""The service with a perceptron of 200 MB: batching, what it adds, starting, and overload."""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

import lumora as lm
from harness import Row, in_turns, options, progress, publish, repeated, require_agreement
from servers import Server, lumora_server

WIDTHS, CLIENTS, MOST_ROWS = (1024, 4096, 4096, 4096, 3072, 256), 16, 64


def export(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """One row, and NumPy's answer for it."""
    random = np.random.default_rng(0)
    shapes = pairwise(WIDTHS)
    layers = [random.standard_normal((m, n), np.float32) / np.float32(m**0.5) for m, n in shapes]

    def perceptron(x: Any, xp: Any = lm) -> Any:
        for weights in layers[:-1]:
            x = xp.maximum(x @ weights, 0)
        return x @ layers[-1]

    row = random.standard_normal((1, WIDTHS[0]), np.float32)
    dynamic = {"x": {0: lm.Dim("batch", MOST_ROWS, buckets=(1, CLIENTS))}}
    lm.export(lm.compile(lambda x: perceptron(x), dynamic=dynamic), path, row, batch="batch")
    return row, perceptron(row, np)


def request(x: np.ndarray, is_binary: bool = True) -> bytes:
    data = {"parameters": {"binary_data_size": x.nbytes}} if is_binary else {"data": x.tolist()}
    inputs = [{"name": "x", "shape": x.shape, "datatype": "FP32", **data}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": is_binary}}).encode()
    body = text + x.tobytes() * is_binary
    lengths = f"Content-Length: {len(body)}\r\nInference-Header-Content-Length: {len(text)}"
    return (
        f"POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\n{lengths}\r\n\r\n".encode() + body
    )


class Caller:
    """The least of a client, since it shares the cores with what is measured."""

    def __init__(self, server: Server) -> None:
        self.server, self.idle = server, list[Any]()

    async def __call__(self, sent: bytes) -> tuple[int, bytes]:
        if self.idle:
            reader, writer = self.idle.pop(0)  # In turn, so that the server closes none as idle.
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(sent)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"\ncontent-length: (\d+)", head)[0]))
        self.idle.append((reader, writer))
        return int(head.split()[1]), body

    async def __aenter__(self) -> "Caller":
        return self

    async def __aexit__(self, *_: object) -> None:
        for _, writer in self.idle:
            writer.close()


async def closed_loop(server: Server, sent: bytes, clients: int, seconds: float) -> list[float]:
    """The time of each request, from clients that send one after another."""
    times, end = [], time.perf_counter() + seconds

    async def client() -> None:
        async with Caller(server) as call:
            while (start := time.perf_counter()) < end or not times:
                status, body = await call(sent)
                assert status == 200, body
                times.append(time.perf_counter() - start)

    await asyncio.gather(*(client() for _ in range(clients)))
    return times


def seconds_each(server: Server, sent: bytes, clients: int = CLIENTS) -> float:
    start = time.perf_counter()
    count = len(uvloop.run(closed_loop(server, sent, clients, 2)))
    return (time.perf_counter() - start) / count


def alone(server: Server, sent: bytes, seconds: float = 1) -> float:
    return statistics.median(uvloop.run(closed_loop(server, sent, 1, seconds)))


async def answer(server: Server, sent: bytes) -> np.ndarray:
    async with Caller(server) as call:
        return np.array([json.loads((await call(sent))[1])["outputs"][0]["data"]])


async def flood(server: Server, sent: bytes, rate: float, seconds: float) -> Row:
    """Requests leave at a fixed rate, whatever has become of the ones before."""
    statuses, longest, memory, tasks = Counter[int](), 0.0, [], set[asyncio.Task[None]]()

    async def one() -> None:
        nonlocal longest
        begun, status = time.perf_counter(), (await call(sent))[0]
        statuses[status] += 1
        longest = max(longest, time.perf_counter() - begun)

    async with Caller(server) as call:
        start, count = time.perf_counter(), 0
        while (passed := time.perf_counter() - start) < seconds:
            while count < passed * rate:
                tasks.add(task := asyncio.create_task(one()))
                task.add_done_callback(tasks.discard)
                count += 1
            if passed > seconds / 10 * (len(memory) + 0.9):
                memory.append(server.megabytes())
            await asyncio.sleep(0.005)
        await asyncio.wait(tasks, timeout=120)
    return {
        "Sent a second": count / seconds,
        "Sent": count,
        "Answered": statuses[200],
        "429": statuses[429],
        "Other, or never": count - statuses[200] - statuses[429],
        "Longest, s": longest,
        "MB in the first tenth": memory[0],
        "MB in the last": memory[-1],
    }


def deploy(server: Server, file: Path) -> None:
    command = [sys.executable, "-m", "lumora", "deploy", file, "--name", "m", "--url", server.url]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    while server.api("deployments/m")["tuning"] in ("waiting", "running"):
        time.sleep(0.5)


def from_nothing(server: Server, sent: bytes) -> float:
    while server.process.children():
        time.sleep(0.1)
    return alone(server, sent, 0)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--overload", type=float, default=300, metavar="SECONDS")
    args = parser.parse_args()
    # By default a server would tune between the turns, and so disturb the other's.
    flags = ["--threads", args.threads, "--search", args.search or 0]
    with tempfile.TemporaryDirectory() as folder:
        row, expected = export(file := Path(folder, "m.lumora"))
        binary, text, tables = request(row), request(row, is_binary=False), {}
        with lumora_server(*flags) as batched, lumora_server(*flags, "--max-batch", 1) as single:
            for server in (batched, single):
                deploy(server, file)
                require_agreement("the service", uvloop.run(answer(server, text)), expected)
            sides = {"batched": batched, "single": single}
            each = in_turns(
                {k: partial(seconds_each, x, binary) for k, x in sides.items()}, args.rounds
            )
            tables[f"{CLIENTS} clients, requests a second"] = [
                {"Batched": 1 / each["batched"], "One at a time": 1 / each["single"]}
                | {"Ratio": each["single"] / each["batched"]}
            ]
            function = lm.load(file, threads=args.threads, search=args.search)
            forms = {"Binary": binary, "JSON": text}
            turns = {name: partial(alone, batched, sent) for name, sent in forms.items()}
            times = in_turns({"Direct": repeated(lambda: function(row)), **turns}, args.rounds)
            tables["One request, ms"] = [{name: 1000 * x for name, x in times.items()}]
            if args.overload:
                full = request(np.repeat(row, CLIENTS, axis=0))
                capacity = 1 / seconds_each(batched, full)
                progress(f"sending ten times {capacity:.0f} requests a second")
                flooded = uvloop.run(flood(batched, full, 10 * capacity, args.overload))
                title = f"{args.overload:g} s at ten times its capacity, {CLIENTS} rows a request"
                tables[title] = [{"Capacity": capacity, **flooded}]
        with lumora_server(*flags, "--keep-alive", 0) as server:
            deploy(server, file)
            start = in_turns({"Seconds": partial(from_nothing, server, binary)}, args.rounds)
            tables["From no worker to an answer"] = [{**start}]
    publish(tables, args)


if __name__ == "__main__":
    main()
