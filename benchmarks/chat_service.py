"""Streamed chats with SmolLM2 at 8 bits: `lumora serve` against a native llama-server."""

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

import harness
import llama_peer
from checkpoint import DEFAULT, Checkpoint
from generation import lumora_side, time_decode
from gguf_files import gguf_file
from lumora import models
from prose import prose
from servers import Server, llama_server, lumora_server

CLIENTS, REQUESTS_EACH = 8, 2


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    to_first: float
    after_first: float


def questions(words: int) -> Iterator[str]:
    """No two begin alike, so only the template's opening can come from a cache."""
    text = prose().split()
    for number in count():
        start = number * words % (len(text) - words)
        yield f"{number}. Explain this: {' '.join(text[start : start + words])}"


async def ask(server: Server, question: str, tokens: int) -> Answer:
    """The least of a client, since it shares the cores with what is measured."""
    request = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
    request |= {"temperature": 0, "ignore_eos": True}
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
    start, first, events = time.perf_counter(), None, []
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    while not (line := await reader.readline()).startswith(b"data: [DONE]"):
        if not line:
            sys.exit(f"{server.url} ended an answer early, after {events[-1:]}")
        if line.startswith(b"data: "):
            events.append(line[6:])
            first = first or (time.perf_counter() if _text(events[-1]) else None)
    end, usage = time.perf_counter(), json.loads(events[-1])["usage"]
    writer.close()
    if not first or usage["completion_tokens"] != tokens:
        sys.exit(f"{server.url} gave {usage['completion_tokens']} of {tokens} tokens")
    return Answer("".join(map(_text, events)), usage["prompt_tokens"], first - start, end - first)


def _text(event: bytes) -> str:
    return "".join(x["delta"].get("content") or "" for x in json.loads(event)["choices"])


class Load:
    """One server's turns. Every server is asked the same questions, in the same order."""

    def __init__(self, server: Server, words: int, tokens: int) -> None:
        self._server, self._questions, self._tokens = server, questions(words), tokens
        self.turns = defaultdict[int, list[list[Answer]]](list)

    def seconds_a_token(self, clients: int) -> float:
        async def client() -> list[Answer]:
            one = partial(ask, self._server, tokens=self._tokens)
            return [await one(next(self._questions)) for _ in range(REQUESTS_EACH)]

        async def together() -> list[Answer]:
            return [
                x
                for some in await asyncio.gather(*(client() for _ in range(clients)))
                for x in some
            ]

        start = time.perf_counter()
        self.turns[clients].append(answers := uvloop.run(together()))
        return (time.perf_counter() - start) / (len(answers) * self._tokens)

    def row(self, clients: int, seconds: float) -> harness.Row:
        answers = [x for turn in self.turns[clients][1:] for x in turn]
        median, late = np.percentile([1000 * x.to_first for x in answers], [50, 99])
        prompt = int(np.mean([x.prompt_tokens for x in answers]))
        rates = {"Clients": clients, "Mean prompt": prompt, "Tokens/s": 1 / seconds}
        return rates | {"First token, ms: 50th": median, "99th": late}


def require_same_start(servers: list[Server]) -> None:
    question = "What is the capital of France?"
    texts = [uvloop.run(ask(server, question, 7)).text for server in servers]
    if len(set(texts)) > 1:
        sys.exit(f"the servers' answers differ: {texts}")


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--words", type=harness.positive, default=40, help="of each question")
    parser.add_argument("--tokens", type=harness.positive, default=128, help="of each answer")
    beside_python = Path(sys.executable).with_name("llama-server")
    parser.add_argument("--llama-server", type=Path, default=beside_python, metavar="PROGRAM")
    args = parser.parse_args()
    llama_peer.start()
    file, search = gguf_file(Checkpoint(DEFAULT), "q8"), args.search
    ours = [DEFAULT, "--quantize", "q8", *([] if search is None else ["--search", search])]
    theirs = [args.llama_server, "--model", file, "--parallel", CLIENTS, "--ctx-size", 8192]
    with ExitStack() as stack:
        starts = {"Lumora": partial(lumora_server, *ours)} | {
            f"llama-server, flash {x}": partial(llama_server, *theirs, "--flash-attn", x)
            for x in ("on", "off")
        }
        servers = {k: stack.enter_context(x("--threads", args.threads)) for k, x in starts.items()}
        require_same_start(list(servers.values()))
        loads = {name: Load(x, args.words, args.tokens) for name, x in servers.items()}
        cases = {f"{name}, {n}": (name, n) for n in (1, CLIENTS) for name in loads}
        turns = {k: partial(loads[name].seconds_a_token, n) for k, (name, n) in cases.items()}
        times = harness.in_turns(turns, args.rounds)
        rows = [{"Server": x} | loads[x].row(n, times[k]) for k, (x, n) in cases.items()]

        model = models.load(DEFAULT, quantize="q8", threads=args.threads, search=search)
        question = next(questions(args.words))
        ids = model.tokenizer.encode_chat([{"role": "user", "content": question}])
        alone = {
            "generate": partial(time_decode, lumora_side(model), ids, args.tokens - 1),
            "Served": lambda: uvloop.run(ask(servers["Lumora"], question, args.tokens)).after_first,
        }
        seconds = harness.in_turns(alone, 3 * args.rounds)  # These turns are short, and so noisy.
        rates = {name: (args.tokens - 1) / x for name, x in seconds.items()}
    share = {"Ratio": rates["Served"] / rates["generate"]}
    tables = {f"Answers of {args.tokens} tokens, with the time of their prompts": rows}
    harness.publish(tables | {"One client's tokens a second, decoding": [rates | share]}, args)


if __name__ == "__main__":
    main()
