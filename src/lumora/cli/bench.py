"""`lumora bench`: a model's rates, beside what the machine allows."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lumora as lm
from lumora.cli import options
from lumora.cli.output import note, write, write_json, write_table
from lumora.cli.perplexity import check_text, perplexity
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Cost, Model


def bench(
    name: options.ModelName,
    prompt: Annotated[int, Option(min=1, help="Tokens in the prompt test.")] = 512,
    decode: Annotated[int, Option(min=1, help="Tokens in the decode test.")] = 128,
    depth: Annotated[int, Option(min=1, help="Tokens cached before decoding starts.")] = 1,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each test.")] = 5,
    text: Annotated[
        Path | None,
        Option(
            "--perplexity", metavar="FILE", help="Score this UTF-8 text, in place of the timings."
        ),
    ] = None,
    window: Annotated[int, Option(min=2, help="Tokens in each window of --perplexity.")] = 512,
    as_json: options.Json = False,
    quantize: options.Quantize = None,
    kv_cache: options.KvCache = None,
    activations: options.Activations = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
    context: options.Context = None,
) -> None:
    """Measure how fast a model reads a prompt and decodes, or how well it predicts a text."""
    from lumora import models

    if text is not None:
        check_text(text)
    model = models.load_language_model(
        name,
        quantize=quantize,
        kv_cache=kv_cache,
        activations=activations,
        device=device,
        threads=threads,
        search=search,
        context=context,
    )
    if text is not None:
        score = {"model": name} | perplexity(model, text, min(window, model.context))
        (write_json if as_json else _show_perplexity)(score)
        return
    if (needed := max(prompt, depth + decode)) > model.context:
        raise LumoraError(
            f"the tests need {needed} positions, but the context holds {model.context}: "
            "lower --prompt, --decode or --depth, or raise --context"
        )
    words = [token for token in range(model.vocab_size) if token != model.image_token_id]
    ids = random.Random(0).choices(words, k=needed)
    note("[measuring the machine's limits]")
    limits = lm.limits(device, threads)
    note(f"[timing a prompt of {prompt} tokens]")
    prompt_runs = _repeat(lambda: _time_prompt(model, ids[:prompt]), repeats)
    note(f"[timing the decoding of {decode} tokens]")
    decode_runs = _repeat(lambda: _time_decode(model, ids[:depth], decode), repeats)
    steps = [model.cost(1, depth + 1 + step) for step in range(decode)]
    result = {
        "model": name,
        "device": device,
        "threads": limits.threads,
        "bytes_per_weight": model.bytes_per_weight,
        "limits": {
            "bytes_per_second": limits.bytes_per_second,
            "flops_per_second": limits.flops_per_second,
        },
        "prompt": _rates(prompt, prompt_runs, [model.cost(prompt, prompt)], limits),
        "decode": _rates(decode, decode_runs, steps, limits) | {"depth": depth},
    }
    (write_json if as_json else _show)(result)


def _repeat(timed: Callable[[], float], repeats: int) -> list[float]:
    timed()  # The first run pays for page faults.
    return [timed() for _ in range(repeats)]


def _time_prompt(model: Model, ids: list[int]) -> float:
    model.reset()
    tokens = model.generate(ids, max_tokens=1, ignore_eos=True)
    start = perf_counter()
    next(tokens)
    return perf_counter() - start


def _time_decode(model: Model, ids: list[int], count: int) -> float:
    tokens = model.generate(ids, max_tokens=count + 1, ignore_eos=True)
    next(tokens)  # This one comes from the prompt.
    start = perf_counter()
    list(tokens)
    return perf_counter() - start


def _rates(tokens: int, runs: list[float], costs: Sequence[Cost], limits: Any) -> dict[str, Any]:
    from statistics import median

    seconds = median(runs)
    bandwidth = sum(cost.bytes for cost in costs) / seconds
    arithmetic = sum(cost.flops for cost in costs) / seconds
    shares = {
        "memory": bandwidth / limits.bytes_per_second,
        "arithmetic": arithmetic / limits.flops_per_second,
    }
    return {
        "tokens": tokens,
        "seconds": runs,
        "tokens_per_second": tokens / seconds,
        "bytes_per_second": bandwidth,
        "flops_per_second": arithmetic,
        "share_of_limit": max(shares.values()),
        "limited_by": max(shares, key=shares.__getitem__),
    }


def _show_perplexity(score: dict[str, Any]) -> None:
    write(
        "perplexity {perplexity:.3f} over {tokens} tokens, in windows of {window}\n".format(**score)
    )


def _show(result: dict[str, Any]) -> None:
    def giga(rates: dict[str, Any]) -> list[str]:
        return [f"{rates[key] / 1e9:.1f}" for key in ("bytes_per_second", "flops_per_second")]

    rows = [["", "tokens", "tokens/s", "GB/s", "GFLOP/s", "share of the limit"]]
    for test in ("prompt", "decode"):
        rates = result[test]
        speed = f"{rates['tokens_per_second']:.1f}"
        share = f"{rates['share_of_limit']:.0%} of {rates['limited_by']}"
        rows.append([test, str(rates["tokens"]), speed, *giga(rates), share])
    rows.append(["limit", "", "", *giga(result["limits"]), ""])
    write(
        "{model} on {device}, threads: {threads}, bytes a weight: {bytes_per_weight:.2f}\n".format(
            **result
        )
    )
    write_table(rows, "<>>>><")
