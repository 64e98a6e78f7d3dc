"""Streamed chats with SmolLM2 at 8 bits: `lumora serve` against a native llama-server."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import uvloop

import harness
import llama_peer
from chat_load import CLIENTS, Load, ask, questions
from checkpoint import DEFAULT, Checkpoint
from generation import lumora_side, time_decode
from gguf_files import gguf_file
from lumora import models
from servers import Server, llama_server, lumora_server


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
    ours = [DEFAULT, "--quantize", "q8", "--no-speculate"]
    ours += [] if search is None else ["--search", search]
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
