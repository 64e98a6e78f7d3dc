"""The decode loop's plan for an H100, against that of one step. Nothing is run."""

import json
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from support.offline import compile_for
from support.tiny_decoders import TINY_CONFIGS, save_family

from lumora.compiler.ir.plan import KernelRun, PlanLoop
from lumora.compiler.policy.interface import Policy
from lumora.models import load
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.model import Model
from lumora.models.source import Source
from lumora.runtime.compiled import dispatcher_of

LLAMA_1B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "head_dim": 64}
LLAMA_1B |= {"intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"max_position_embeddings": 8192, "num_hidden_layers": 16}


class Untouched(frozenset):
    def view(self, name, shape):
        return np.zeros(shape, np.uint16).view(ml_dtypes.bfloat16)


def plan_of(model, name):
    """The plan, and the node in each slot that holds an input, a state or a weight."""
    function, example = model.engine.programs()[name]
    program = dispatcher_of(function).prepare(example, {})[0].program
    executable, graph = program.cached.executable, program.graph
    return executable.plan, dict(enumerate(executable.layouts(graph), 1 + len(graph.outputs)))


def runs_of(steps):
    return [x for x in steps if isinstance(x, KernelRun)]


def uses(steps, slots):
    """How many runs use each state and weight, by its kind and its shape."""
    nodes = (slots.get(slot) for run in runs_of(steps) for slot in {x for x, _ in run.operands})
    return Counter((x.op, x.shape) for x in nodes if x and x.op != "input")


def depth(steps):
    """The longest chain of runs that wait for each other, summed over the stretches."""
    total, stretch = 0, []
    for step in steps:
        if isinstance(step, PlanLoop):
            total, stretch = total + max(stretch), []
        else:
            stretch.append(1 + max((stretch[-x.back] for x in step.waits), default=0))
    return total + max(stretch)


def loop_of(steps):
    (loop,) = (x for x in steps if isinstance(x, PlanLoop))
    return loop


@pytest.mark.slow
def test_llama_1b_takes_few_more_kernels_than_a_step(monkeypatch, tmp_path):
    compile_for(monkeypatch, 90)
    # One program might split attention where the other does not, which is no fault of the loop's.
    split = Policy.split_k_sizes
    monkeypatch.setattr(Policy, "split_k_sizes", lambda *x: split(*x) * (len(x[1].axes) < 3))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_1B))
    config = LlamaConfig(Settings.read(tmp_path / "config.json"))
    network = Llama(config, config.select(Untouched()), 8192)
    model = Model(network, Source(tmp_path), 8192, device="cuda", search=0)
    (step, step_slots), (plan, slots) = plan_of(model, "decode"), plan_of(model, "generate")
    body = loop_of(plan.steps).body
    assert not uses(plan.steps, slots) and plan.arena_bytes < 4 << 20
    cache = "state", (8, 8320, 64)
    assert uses(body, slots)[cache] == uses(step.steps, step_slots)[cache]
    assert depth(body) <= depth(step.steps) + 6  # The step ends at the logits.
    assert depth(loop_of(body).body) <= 6  # One round of top-k and top-p.

    # With no loop to keep them apart, the output head could fuse into the draw.
    function, (*arguments, _) = model.engine.programs()["generate"]
    assert function.report(*arguments, False).seconds < 1.1 * model.reports()["decode"].seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "quantize"), [*((x, None) for x in TINY_CONFIGS), ("qwen3", "q4")]
)
def test_no_weight_or_cache_is_copied_around_the_loop(monkeypatch, tmp_path, kind, quantize):
    compile_for(monkeypatch, 90)
    model = load(save_family(tmp_path, kind), device="cuda", quantize=quantize, search=0)
    plan, slots = plan_of(model, "generate")
    assert not uses(plan.steps, slots)
    assert "state" in {op for op, _ in uses(loop_of(plan.steps).body, slots)}
