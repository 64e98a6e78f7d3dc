"""Only what a model runs may fail, and a loop that ends early costs only its iterations."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_loops import INT64_MAX, TABLE, search, search_model
from support.onnx_text import interpreted, model

import lumora as lm
from lumora.backends import runs_in_order
from lumora.compiler.ir.plan import Plan, PlanLoop
from lumora.graph import interpret
from lumora.onnx import load

GOALS = (6, 0, 15, 1)  # The second never starts, and the third takes the table's last entry.

BRANCHES = """(int64 i, float[2] x) => (float[] y) <int64 five = {5}, int64 nine = {9}> {
    is_inside = Less(i, five)
    y = If(is_inside) <
        then_branch = t () => (a) { entry = Gather(table, i) a = Add(x, entry) },
        else_branch = e () => (b) {
            is_near = Less(i, nine)
            b = If(is_near) <
                then_branch = near () => (c) { c = Neg(x) },
                else_branch = far () => (d) { d = Gather(x, nine) }>
        }>
}"""


def numbers(results):
    return [np.asarray(x).tolist() for x in results]


def check_search(function):
    for goal in GOALS:
        assert numbers(function(np.float32(goal))) == search(goal)
    with pytest.raises(IndexError):  # A bad index reads on as a good one, but never meets the goal.
        function(np.float32(np.inf))
    assert numbers(function(np.float32(3))) == search(3)


def check_branches(function):
    assert [function(i, [1, 2])[0].tolist() for i in (3, 7)] == [[5, 6], [-1, -2]]
    for i in (-6, 9):
        with pytest.raises(IndexError):
            function(i, [1, 2])


@pytest.mark.everywhere
def test_nested_loops_end_early(device):
    check_search(load(search_model(), device=device))


def test_only_the_branch_that_is_taken_fails(device):
    check_branches(load(model(BRANCHES, table=TABLE), device=device))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "cuda-emulator"])
def test_after_a_search(place):
    check_search(load(search_model(10**9), device=place, search=2))
    check_branches(load(model(BRANCHES, table=TABLE), device=place, search=2))


@pytest.mark.parametrize("most", [-1, 0, 2, 100, 10**9, INT64_MAX])
def test_every_kind_of_trip_count(most):
    function = load(search_model(most), device="reference")
    assert [numbers(function(goal)) for goal in GOALS] == [search(goal, most) for goal in GOALS]
    assert function.report(1).graph is function.report(2).graph


def test_workers_leave_a_loop_together(device):
    """Every iteration has many tiles, and the condition is written before most of them run."""
    graph = """(float[64, 1024] x, int64 last) => (y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (i, c, a) => (more, doubled) {
            more = Less(i, last)
            doubled = Add(a, a)
        }>
    }"""
    function = load(model(graph), device=device, threads=2)
    x = np.arange(64 * 1024, dtype=np.float32).reshape(64, 1024)
    for last in (2, 0, 3):
        np.testing.assert_array_equal(function(x, last)[0], x * 2 ** (last + 1))


def test_a_branch_on_a_carried_flag_stays_in_the_loop():
    graph = """(float[2000] x) => (y, last) <bool yes = {1}, float top = {5}> {
        y, last = Loop("", yes, x, yes) <body = b (i, c, a, flag) => (more, next, flipped) {
            next = If(flag) <then_branch = t () => (r) { r = Add(a, a) },
                             else_branch = e () => (s) { s = Add(a, x) }>
            flipped = Not(flag) most = ReduceMax<keepdims = 0>(next) more = Less(most, top)
        }>
    }"""
    assert numbers(interpreted(graph)(np.ones(2000, np.float32))) == [[6] * 2000, False]


def test_a_computed_input_that_decides_a_rank_is_refused_by_name():
    function = interpreted("(float[1] x, int64[1] n) => (y) { y = Unsqueeze(x, n) }")
    outer = lm.compile(lambda x, n: function(x, n + 1)[0], device="reference")
    with pytest.raises(lm.LumoraError, match=r"Unsqueeze: .* itself computed"):
        outer(np.float32([1]), np.int64([2]))


def loop_of(header, body):
    return f"r = Loop({header}, x) <body = b (k, c, a) => (more, next) {{ {body} }}>"


def scan_of(rows, index):
    body = f"g = Gather(x, {index}) next = Add(a, g)"
    return f"r = Scan(x, {rows}) <num_scan_inputs = 1, body = b (a, k) => (next) {{ {body} }}>"


ADD_ENTRY = "more = Identity(c) g = Gather(x, {}) next = Add(a, g)"
FAILING = {
    "gather": "r = Gather(x, indices)",
    "constant indices": "r = Gather(x, bad)",
    "constant index": "g = Gather(x, nine) r = Add(x, g)",
    "folded": "g = Gather(bad, bad) r = Cast<to = 1>(g)",
    "elements": "r = GatherElements(x, indices)",
    "scatter": "r = ScatterElements(x, indices, x)",
    "sequence": "s = SequenceConstruct(x) r = SequenceAt(s, nine)",
    "for": loop_of('nine, ""', ADD_ENTRY.format("k")),
    "hoisted": loop_of('nine, ""', ADD_ENTRY.format("indices")),
    "while": loop_of('"", yes', "more = Less(k, nine) g = Gather(x, k) next = Add(a, g)"),
    "scan": scan_of("indices", "k"),
}
CONSTANTS = {"bad": np.int64([0, 9]), "nine": np.int64(9), "zero": np.int64(0), "yes": True}
AROUND = {
    "then": """y = If(runs) <then_branch = t () => (r) {{ {} }},
                             else_branch = e () => (s0) {{ s0 = Identity(x) }}>""",
    "else": """skips = Not(runs)
               y = If(skips) <then_branch = t () => (s0) {{ s0 = Identity(x) }},
                              else_branch = e () => (r) {{ {} }}>""",
    "loop": """y = Loop(nine, runs, x) <body = o (k0, c0, a0) => (more0, r) {{
                   more0 = Less(k0, zero) {} }}>""",
}


def around(name, nodes, **weights):
    graph = f"""(float[2] x, int64[2] indices, int64 n) => (y) {{
        runs = Less(zero, n) {AROUND[name].format(nodes)}
    }}"""
    return interpreted(graph, **CONSTANTS, **weights)


@pytest.mark.parametrize("outer", AROUND)
@pytest.mark.parametrize("inner", FAILING)
def test_a_bad_index_fails_only_where_it_runs(outer, inner):
    function = around(outer, FAILING[inner])
    assert function([1, 2], [0, 9], 0)[0].tolist() == [1, 2]
    with pytest.raises(IndexError):
        function([1, 2], [0, 9], 1)
    assert function.report([1, 2], [0, 9], 0).graph is function.report([1, 2], [0, 9], 1).graph


@pytest.mark.parametrize("outer", AROUND)
def test_an_endless_loop_that_does_not_run_does_not_start(outer):
    function = around(outer, loop_of('"", yes', "more = Less(n, nine) next = Add(a, a)"))
    assert function([1, 2], [0, 1], 0)[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "nodes",
    [
        loop_of('zero, ""', ADD_ENTRY.format("indices")),
        loop_of("nine, no", ADD_ENTRY.format("nine")),
        scan_of("empty", "indices"),
    ],
)
def test_a_loop_without_iterations_does_not_fail(nodes):
    graph = f"(float[2] x, int64[2] indices) => (r) {{ {nodes} }}"
    function = interpreted(graph, **CONSTANTS, no=False, empty=np.zeros(0, np.int64))
    assert function([1, 2], [0, 9])[0].tolist() == [1, 2]


def test_what_a_branch_captures_always_runs():
    graph = f"""(float[2] x, int64[2] indices, int64 n) => (y) {{
        picked = Gather(x, indices) runs = Less(zero, n) {AROUND["then"].format("r = Neg(picked)")}
    }}"""
    with pytest.raises(IndexError):
        interpreted(graph, **CONSTANTS)([1, 2], [0, 9], 0)


def test_an_axis_that_may_be_empty_is_not_indexed_by_the_branch_not_taken():
    branch = AROUND["then"].format("rest = Slice(v, one, end) r = Gather(rest, indices)")
    graph = f"""(float[2] x, float[m] v, int64[2] indices, int64 n) => (y) {{
        runs = Less(zero, n) {branch}
    }}"""
    dims = {"m": lm.Dim("m", 8, buckets=())}
    function = interpreted(graph, dims=dims, one=[1], end=[INT64_MAX], **CONSTANTS)
    assert function([1, 2], [3, 4, 5], [1, 0], 1)[0].tolist() == [5, 4]
    assert function([1, 2], [3], [1, 0], 0)[0].tolist() == [1, 2]


def test_indices_that_are_sure_to_be_good_stay_constant():
    function = around("then", "r = Gather(x, good)", good=np.int64([1, 0]))
    (gather,) = function.report([1, 2], [0, 0], 1).graph.leaves("gather")
    assert interpret(gather.inputs[1:], {}, {})[0].tolist() == [1, 0]


def test_each_example_of_a_vmap_ends_by_itself():
    function = load(search_model(), device="reference")
    mapped = lm.compile(lm.vmap(lambda goal: list(function(goal))), device="reference")
    assert np.transpose(mapped(np.float32(GOALS))).tolist() == [search(goal) for goal in GOALS]


def test_a_gradient_comes_from_the_iterations_that_ran():
    """After the exit the value is 0, where the square root's slope is infinite."""
    graph = """(float x) => (y) <bool yes = {1}, float two = {2}, float zero = {0}> {
        y = Loop(most, yes, x) <body = b (i, c, a) => (more, next) {
            root = Sqrt(a) next = Sub(root, two) more = Less(zero, next)
        }>
    }"""

    def slope(most):
        function = interpreted(graph, most=np.int64(most))
        return lm.compile(lm.train.grad(lambda x: function(x)[0]), device="reference")

    assert slope(5)(np.float32(36)).item() == pytest.approx(1 / 12 * 1 / 4)
    with pytest.raises(lm.LumoraError, match="trip count of at most 65,536"):
        slope(INT64_MAX)(np.float32(36))


def test_files_keep_the_early_exit(tmp_path):
    function = load(search_model(), device="reference")
    lm.export(function, tmp_path / "m.lumora")
    loaded = lm.load(tmp_path / "m.lumora", device="reference")
    check_search(lambda goal: loaded(goal).values())
    lm.export(function, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for goal in GOALS:
        assert numbers(session.run(None, {"goal": np.array(goal, np.float32)})) == search(goal)


def test_a_device_that_cannot_read_a_condition_refuses_a_long_loop():
    plan = Plan([PlanLoop(1, 0, [], condition=(0, 0))], 1, 2)
    assert not list(runs_in_order(plan, [3]))
    with pytest.raises(lm.LumoraError, match="cannot leave a loop early"):
        list(runs_in_order(plan, [10**9]))
