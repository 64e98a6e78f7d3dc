"""`lumora bench`: measures prefill and decode speed against the roofline, or perplexity."""

import math
import random
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lumora as lm
from lumora.cli import options
from lumora.cli.output import note, write, write_json, write_table
from lumora.cli.text import read_chunks
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Cost, Model

_ROOFLINE_KEYS = ("bytes_per_second", "flops_per_second")
_CHUNK_CHARACTERS = 1 << 16


def bench(
    name: options.ModelName,
    loading: options.LanguageModelOptions,
    prompt: Annotated[int, Option(min=1, help="Tokens in the prefill test.")] = 512,
    decode: Annotated[int, Option(min=1, help="Tokens in the decode test.")] = 128,
    depth: Annotated[int, Option(min=1, help="Tokens in the KV cache when decoding starts.")] = 1,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each test.")] = 5,
    text: Annotated[
        Path | None, Option("--perplexity", metavar="FILE", help="Score this UTF-8 text instead.")
    ] = None,
    window: Annotated[int, Option(min=2, help="Tokens in each window of --perplexity.")] = 512,
    as_json: options.Json = False,
) -> None:
    """Measure a model's prefill and decode speed, or its perplexity on a text."""
    if text is not None:
        _check_text(text)
    model = loading.load(name)
    if text is not None:
        score = {"model": name} | _perplexity(model, text, min(window, model.context))
        line = "perplexity {perplexity:.3f} over {tokens} tokens, in windows of {window}\n"
        return write_json(score) if as_json else write(line.format(**score))
    positions = max(prompt, depth + decode)
    if positions > model.context:
        raise LumoraError(
            f"the tests need {positions} positions, but the context holds {model.context}: "
            "lower --prompt, --decode or --depth, or raise --context"
        )
    text_tokens = [token for token in range(model.vocab_size) if token != model.image_token_id]
    ids = random.Random(0).choices(text_tokens, k=positions)
    note("[measuring the machine's limits]")
    measured = [lm.limits(loading.device, loading.threads)]
    # The first run of each test is dropped, because it pays for page faults.
    note(f"[timing a prompt of {prompt} tokens]")
    prefill_runs = [_time_prefill(model, ids[:prompt]) for _ in range(1 + repeats)][1:]
    note(f"[timing the decoding of {decode} tokens]")
    decode_runs = [_time_decode(model, ids[:depth], decode) for _ in range(1 + repeats)][1:]
    # Measure again: if the machine was busy the first time, a test could exceed the roofline.
    measured.append(lm.limits(loading.device, loading.threads))
    limits = measured[0].best_with(measured[1])
    decode_costs = [model.cost(1, depth + 1 + step) for step in range(decode)]
    result = {
        "model": name,
        "device": loading.device,
        "threads": limits.threads,
        "bytes_per_weight": model.bytes_per_weight,
        "limits": {key: getattr(limits, key) for key in (*_ROOFLINE_KEYS, "dot_rates")},
        "prompt": _rates(prompt, prefill_runs, [model.cost(prompt, prompt)], limits),
        "decode": _rates(decode, decode_runs, decode_costs, limits) | {"depth": depth},
    }
    return write_json(result) if as_json else _print_rates(result)


def _time_prefill(model: "Model", ids: list[int]) -> float:
    model.reset()
    tokens = model.generate(ids, max_tokens=1, ignore_eos=True)
    start = perf_counter()
    next(tokens)
    return perf_counter() - start


def _time_decode(model: "Model", ids: list[int], count: int) -> float:
    tokens = model.generate(ids, max_tokens=count + 1, ignore_eos=True, speculate=False)
    next(tokens)  # The first token comes from the prefill.
    start = perf_counter()
    list(tokens)
    return perf_counter() - start


def _rates(tokens: int, runs: list[float], costs: list["Cost"], limits: Any) -> dict[str, Any]:
    """The rates of the median run, and how near it comes to the machine's limits."""
    from statistics import median

    seconds = median(runs)
    steps = [cost.least_seconds(limits) for cost in costs]
    roofline_seconds = {bound: sum(step[bound] for step in steps) for bound in steps[0]}
    bound = max(roofline_seconds, key=roofline_seconds.__getitem__)
    return {
        "tokens": tokens,
        "seconds": runs,
        "tokens_per_second": tokens / seconds,
        "bytes_per_second": sum(cost.bytes for cost in costs) / seconds,
        "flops_per_second": sum(cost.flops for cost in costs) / seconds,
        "share_of_limit": roofline_seconds[bound] / seconds,
        "limited_by": bound,
    }


def _print_rates(result: dict[str, Any]) -> None:
    def giga(rates: dict[str, Any]) -> list[str]:
        return [f"{rates[key] / 1e9:.1f}" for key in _ROOFLINE_KEYS]

    rows = [["", "tokens", "tokens/s", "GB/s", "GFLOP/s", "share of the limit"]]
    for test in ("prompt", "decode"):
        rates = result[test]
        speed = f"{rates['tokens_per_second']:.1f}"
        share = f"{rates['share_of_limit']:.0%} of {rates['limited_by']}"
        rows.append([test, str(rates["tokens"]), speed, *giga(rates), share])
    rows.append(["limit", "", "", *giga(result["limits"]), ""])
    for name, rate in result["limits"]["dot_rates"].items():
        rows.append([f"limit, {name}", "", "", "", f"{rate / 1e9:.1f}", ""])
    title = "{model} on {device}, threads: {threads}, bytes per weight: {bytes_per_weight:.2f}\n"
    write(title.format(**result))
    write_table(rows, "<>>>><")


def _check_text(path: Path) -> None:
    """Read the whole file once, so that a bad one is reported before any download or compile."""
    if not path.is_file():  # A pipe could not be read twice.
        raise LumoraError(f"there is no file {path}: give the path of a text file")
    if sum(len(chunk.strip()) for chunk in _chunks(path)) == 0:
        raise LumoraError(f"{path} is empty: give a file of text")


def _perplexity(model: "Model", path: Path, window: int) -> dict[str, Any]:
    """Score each token once, given the tokens before it in its window."""
    bos = model.tokenizer.encode("")  # This is empty if the model expects no BOS token.
    ids = chain.from_iterable(model.tokenizer.encode(chunk)[len(bos) :] for chunk in _chunks(path))
    nats, count = 0.0, 0
    # Without a BOS token, a window starts with the last token of the window before.
    start = bos or list(islice(ids, 1))
    while scored := list(islice(ids, window - len(start))):
        nats += float(model.surprise(start + scored).sum())
        count += len(start + scored) - 1
        start = bos or scored[-1:]
    if not count:
        raise LumoraError(f"{path} holds one token, which leaves none to predict: give more text")
    if not math.isfinite(nats):
        raise LumoraError("the model gave logits that are not finite: check its weight files")
    return {"perplexity": math.exp(nats / count), "tokens": count, "window": window}


def _chunks(path: Path) -> Iterator[str]:
    """The text in chunks that end before white space, where a tokenizer would split it too."""
    rest = ""
    for chunk in read_chunks(path, lambda file: file.read(_CHUNK_CHARACTERS)):
        whole_words = chunk.rpartition(" ")[0].rstrip()
        end = len(whole_words) if whole_words and len(chunk) == _CHUNK_CHARACTERS else len(chunk)
        yield rest + chunk[:end]
        rest = chunk[end:]
    yield rest
