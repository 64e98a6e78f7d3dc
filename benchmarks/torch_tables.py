"""PyTorch's OpInfo and ModuleInfo tables: how many samples pass, are refused and why, or are wrong.

python benchmarks/torch_tables.py --table ops --only '^linalg' --samples 8 --device cpu
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import lumora.torch
from lumora import LumoraError
from torch_samples import Sample, module_samples, operation_samples
from torch_verdicts import OutOfScopeError, eager_result, judge


class UntraceableError(Exception):
    """PyTorch cannot make one graph of a sample, so no back end sees all of it."""


@dataclass
class Outcomes:
    """`passed` counts by how samples were judged. The others give the samples of each reason."""

    passed: Counter[str] = field(default_factory=Counter)
    refused: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    left_out: Counter[str] = field(default_factory=Counter)
    wrong: dict[str, str] = field(default_factory=dict)


def _without_dynamo(sample: Sample, backend: Any) -> Callable[..., Any]:
    """Gives the back end a graph of one call, as Dynamo does for a function of PyTorch's."""

    def call(*tensors: Any) -> Any:
        return sample.function(*tensors)

    def run(*tensors: Any) -> Any:
        graph = torch.fx.Graph()
        inputs = tuple(graph.placeholder(f"x{i}") for i in range(len(tensors)))
        graph.output(graph.call_function(call, inputs))
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        examples = [mode.from_tensor(x, static_shapes=True) for x in tensors]
        with tracing(TracingContext(mode)):
            compiled = backend(torch.fx.GraphModule({}, graph), examples)
        return compiled(*tensors)

    return run


def _with_dynamo(sample: Sample, backend: Any) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(sample.function, backend=backend, fullgraph=True, dynamic=False)


def lumora_result(sample: Sample, device: str, dynamo: bool) -> Any:
    """Dynamo is slow, so unless it is asked for it only takes what cannot be traced without it."""
    is_traced = False

    @wraps(lumora.torch.backend)  # So Dynamo traces what it does for Lumora.
    def backend(graph: Any, inputs: Sequence[Any]) -> Any:
        nonlocal is_traced
        compiled = lumora.torch.backend(graph, inputs, options={"device": device, "threads": 1})
        is_traced = True
        return compiled

    for compiler in [_with_dynamo] if dynamo else [_without_dynamo, _with_dynamo]:
        try:
            return sample.evaluate(compiler(sample, backend))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if is_traced or isinstance(cause, LumoraError):
                raise cause from None
    # The failure is PyTorch's only if it also happens with PyTorch's own back end.
    try:
        sample.evaluate(_with_dynamo(sample, "aot_eager"))
    except Exception as error:
        line = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise UntraceableError(line[:60]) from None
    raise cause


def verdict(sample: Sample, device: str, dynamo: bool) -> str:
    """Says how a sample passed, or raises."""
    expected = eager_result(sample)
    found = lumora_result(sample, device, dynamo)
    try:
        return judge(sample, found, expected)
    except AssertionError:
        # PyTorch's own Python may take another branch when it is compiled, whatever the back end.
        traced = sample.evaluate(_with_dynamo(sample, "eager"))
        judge(sample, found, expected._replace(values=traced))
    raise OutOfScopeError(f"Dynamo alone changes the result of {sample}, and Lumora matches Dynamo")


def outcomes(samples: Iterable[Sample], device: str, dynamo: bool = False) -> Outcomes:
    found = Outcomes()
    capture = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with warnings.catch_warnings(), torch._dynamo.config.patch(allow_rnn=True, **capture):
        warnings.simplefilter("ignore")
        for sample in samples:
            try:
                found.passed[verdict(sample, device, dynamo)] += 1
            except OutOfScopeError as error:
                found.left_out[str(error)] += 1
            except UntraceableError as error:
                found.refused[f"PyTorch cannot trace it: {error}"].append(sample)
            except Exception as error:
                if refusal := re.match(r"Lumora cannot compile (.*?): ", str(error)):
                    found.refused[re.sub(r" \(\S+:\d+\)", "", refusal[1])].append(sample)
                else:
                    problem = " ".join(str(error).split())
                    found.wrong[str(sample)] = f"{type(error).__name__}: {problem}"
    return found


def report(title: str, found: Outcomes) -> None:
    for reason, samples in sorted(found.refused.items(), key=lambda item: -len(item[1])):
        entries = " ".join(dict.fromkeys(sample.entry for sample in samples))
        print(f"refused {len(samples):4}  {reason}  [{entries}]")
    for name, problem in found.wrong.items():
        print(f"WRONG {name}: {problem[:300]}")
    for reason, count in found.left_out.items():
        print(f"left out {count:3}  {reason}")
    for how, count in found.passed.most_common():
        print(f"passed {count:5}  {how}")
    passed, refused = found.passed.total(), sum(map(len, found.refused.values()))
    share = passed / max(passed + refused + len(found.wrong), 1)
    counts = f"{passed} passed ({share:.1%}), {refused} refused, {len(found.wrong)} wrong"
    print(f"{title}: {counts}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=["ops", "modules"], help="by default, both")
    parser.add_argument("--device", default="reference")
    parser.add_argument("--only", default="", help="a pattern for the entries' names")
    parser.add_argument("--samples", type=int, help="at most this many of each entry and mode")
    parser.add_argument("--entries", type=int, help="at most this many entries of each table")
    parser.add_argument("--seed", type=int, default=0, help="it chooses entries and samples")
    parser.add_argument("--dynamo", action="store_true", help="trace every sample with Dynamo")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    is_wrong = False
    for table, samples in {"ops": operation_samples, "modules": module_samples}.items():
        if options.table in (None, table):
            chosen = samples(options.only, options.entries, options.samples, options.seed)
            found = outcomes(chosen, options.device, options.dynamo)
            report(f"{table} of torch {torch.__version__} on {options.device}", found)
            is_wrong |= bool(found.wrong)
    return is_wrong


if __name__ == "__main__":
    sys.exit(main())
