"""A small model that would expand without end is refused, before the work is done."""

import numpy as np
import pytest
from support.onnx_text import interpreted, model

from lumora import LumoraError
from lumora.onnx import UnsupportedError, budget, load, parsing, tracing

ITERATIONS = "more than the limit of 10,000 iterations"
NODES = "more than the limit of 1,000,000 nodes"
CONSTANTS = {"yes": True, "one": np.int64([1]), "start": np.float32([1])}


@pytest.fixture
def traced(monkeypatch):
    """A list with an item for each graph that is traced."""
    calls, call = [], tracing.GraphClosure.__call__
    monkeypatch.setattr(tracing.GraphClosure, "__call__", lambda *a: calls.append(1) or call(*a))
    return calls


def loop(n, inner, header='count, ""', more="Identity(c{n})"):
    body = f"b{n} (i{n}, c{n}, a{n}) => (m{n}, r{n}) {{ m{n} = {more.format(n=n)} {inner} }}"
    return f"r{n - 1} = Loop({header}, a{n - 1}) <body = {body}>"


def with_condition(n, inner):
    return loop(n, inner, "count, yes")


def counting(n, inner):
    return loop(n, inner, '"", yes', "Less(i{n}, count)")


def counting_down(n, inner):
    """Its counter is a carry, which reaches the condition through a second carry."""
    counters = f"less{n} = Sub(k{n}, one) m{n} = Greater(late{n}, one)"
    signature = f"b{n} (i{n}, c{n}, a{n}, k{n}, late{n}) => (m{n}, r{n}, less{n}, next{n})"
    body = f"{signature} {{ {counters} next{n} = Identity(less{n}) {inner} }}"
    return f'r{n - 1}, u{n}, v{n} = Loop("", yes, a{n - 1}, count, count) <body = {body}>'


def measuring(n, inner):
    """Its condition is the size of what the loops inside it give."""
    return loop(n, f"{inner} size{n} = Size(r{n})", '"", yes', "Less(size{n}, count)")


def scan(n, inner):
    body = f"b{n} (a{n}, row{n}) => (r{n}) {{ {inner} }}"
    return f"r{n - 1} = Scan(a{n - 1}, rows) <num_scan_inputs = 1, body = {body}>"


def sequence_map(n, inner):
    body = f"b{n} (item{n}, a{n}) => (r{n}) {{ {inner} }}"
    mapped = f"s{n} = SequenceMap(items, a{n - 1}) <body = {body}>"
    return f"{mapped} r{n - 1} = ConcatFromSequence<axis = 0>(s{n})"


def nest(kind, depth, innermost="Concat<axis = 0>(a{}, start)"):
    nodes = f"r{depth} = {innermost.format(depth)}"
    for n in range(depth, 0, -1):
        nodes = kind(n, nodes)
    return nodes


def growing(kind, depth, count):
    graph = f"(float[1] a0) => (r0) {{ items = SplitToSequence(rows) {nest(kind, depth)} }}"
    return interpreted(graph, count=np.int64(count), rows=np.zeros(count, np.float32), **CONSTANTS)


@pytest.mark.parametrize("kind", [loop, with_condition, scan, sequence_map])
def test_nested_loops_that_must_be_unrolled(kind, traced):
    assert growing(kind, 2, 3)([5])[0].shape == (18 if kind is sequence_map else 10,)
    with pytest.raises(UnsupportedError, match=ITERATIONS):
        growing(kind, 3, 101)([5])
    assert len(traced) < 400


@pytest.mark.parametrize(("kind", "size"), [(counting, 17), (counting_down, 10)])
def test_nested_loops_whose_conditions_count(kind, size, monkeypatch):
    assert growing(kind, 2, 3)([5])[0].shape == (size,)
    spent, spend = [], budget.TraceBudget.spend

    def counted(self, iterations=0, nodes=0):
        spent.append(iterations)
        spend(self, iterations, nodes)

    monkeypatch.setattr(budget.TraceBudget, "spend", counted)
    with pytest.raises(UnsupportedError, match=ITERATIONS):
        growing(kind, 3, 101)([5])
    assert sum(spent) < 200


def test_three_loops_of_a_thousand_iterations():
    with pytest.raises(UnsupportedError, match=ITERATIONS):
        growing(loop, 3, 1000)([5])


@pytest.mark.parametrize(("kind", "depth", "count"), [(measuring, 3, 1000), (loop, 25, 1)])
def test_what_cannot_be_foreseen_is_counted(kind, depth, count, monkeypatch, traced):
    """The second is tried as a scan at every depth, which doubles the work each time."""
    monkeypatch.setattr(budget, "MAX_ITERATIONS", 100)
    with pytest.raises(UnsupportedError, match="more than the limit of 100 iterations"):
        growing(kind, depth, count)([5])
    assert len(traced) <= 202  # Looking ahead at a condition traces part of a body again.


@pytest.mark.parametrize("header", ['"", ""', '"", yes', "count, yes"])
def test_a_loop_without_an_end(header, traced):
    graph = f"(float[1] a0) => (r0) {{ {loop(1, 'r1 = Neg(a1)', header)} }}"
    with pytest.raises(UnsupportedError, match="has no end"):
        interpreted(graph, count=np.int64(2**63 - 1), **CONSTANTS)([5])
    assert len(traced) < 5


@pytest.mark.parametrize("kind", [loop, counting])
def test_loops_of_constants_that_decide_a_shape(kind, monkeypatch):
    def shaped(count):
        nodes = nest(kind, 3, "Add(a{}, one)")
        graph = f"(float[1] x) => (y) {{ a0 = Identity(one) {nodes} y = Expand(x, r0) }}"
        return interpreted(graph, count=np.int64(count), **CONSTANTS)([5])[0].shape

    monkeypatch.setattr(budget, "MAX_ITERATIONS", 100)
    assert shaped(2) == (1 + (2 if kind is loop else 3) ** 3,)
    with pytest.raises(UnsupportedError, match="more than the limit of 100 iterations"):
        shaped(1000)


def doubling_functions(depth):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    texts = [f"{header} f0 (x) => (y) {{ y = Neg(x) }}"]
    texts += [
        f"{header} f{n} (x) => (y) {{ t = local.f{n - 1}(x) y = local.f{n - 1}(t) }}"
        for n in range(1, depth + 1)
    ]
    return "\n".join(texts)


def test_functions_that_double_are_counted_without_being_expanded(monkeypatch):
    def main(depth):
        graph = f"(float[1] x) => (y) {{ y = local.f{depth}(x) }}"
        return load(model(f"{graph} {doubling_functions(depth)}"), device="reference")

    assert main(3)([5])[0].tolist() == [5]
    monkeypatch.delattr(parsing.ModelParser, "_parse_node")
    with pytest.raises(LumoraError, match=NODES):
        main(25)


def test_a_large_body_is_not_unrolled_many_times(traced):
    body = "t = local.f9(a1) r1 = Concat<axis = 0>(t, start)"
    graph = f"(float[1] a0) => (r0) {{ {loop(1, body)} }} {doubling_functions(9)}"
    with pytest.raises(UnsupportedError, match=NODES):
        interpreted(graph, count=np.int64(1000), **CONSTANTS)([5])
    assert len(traced) < 2**11


def test_a_sequence_of_too_many_parts():
    graph = "(float[1] x) => (y) { wide = Expand(x, size) y = SplitToSequence(wide) }"
    with pytest.raises(UnsupportedError, match="more than the limit of 10,000"):
        interpreted(graph, size=np.int64([10**10]))([5])
