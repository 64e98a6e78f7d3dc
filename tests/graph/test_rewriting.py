"""Rewriting graphs, and the passes that are nothing but a rewrite rule."""

import numpy as np
import pytest
from support.cases import sample

import lumora as lm
from lumora.graph import interpret, primitives, rebuild, rewrite, rewrite_graph, trace, walk
from lumora.graph.contractions import recognise_matmuls

X = np.array([1.0, 4.0, 9.0])


def sin_to_sqrt(node, inputs):
    return primitives.elementwise("sqrt", *inputs) if node.op == "sin" else None


def evaluate(graph, *arrays):
    return interpret(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)), {})


def test_a_rule_sees_rewritten_inputs_and_leaves_other_nodes_shared():
    graph = trace(lambda x: (lm.sin(lm.sin(x)) + 1, x * x), X)
    rewritten = rewrite_graph(graph, sin_to_sqrt)
    np.testing.assert_allclose(evaluate(rewritten, X)[0], X**0.25 + 1)
    assert rewritten.outputs[1] is graph.outputs[1]


def test_only_rewrite_graph_enters_the_body_of_a_scan():
    graph = trace(lambda x: lm.scan(lambda total, y: (total + lm.sin(y), None), x[0], x)[0], X)
    assert evaluate(rewrite_graph(graph, sin_to_sqrt), X)[0] == 7
    assert rewrite(graph.outputs, sin_to_sqrt)[graph.outputs[0]] is graph.outputs[0]


def test_rebuild_does_not_look_under_a_replaced_node():
    graph = trace(lambda x: (lm.sin(x), lm.sin(x) * 2), X)
    (doubled,) = rebuild(graph.outputs[1:], {graph.outputs[0]: primitives.weight(X)})
    np.testing.assert_array_equal(interpret([doubled], {}, {})[0], X * 2)


@pytest.mark.parametrize(
    ("equation", "shapes", "counts"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)], (0, 1, 1, 1)),
        ("bij,bkj->kbi", [(5, 2, 3), (5, 4, 3)], (1, 1, 1, 1)),
        ("ijk,kj->i", [(2, 3, 4), (4, 3)], (0, 1, 2, 0)),
    ],
)
def test_a_sum_of_products_becomes_one_product_node(equation, shapes, counts):
    arrays = [sample(shape, lm.float64) for shape in shapes]
    graph = trace(lambda *operands: lm.einsum(equation, *operands), *arrays)
    roots, given = recognise_matmuls(graph.outputs), dict(zip(graph.inputs, arrays, strict=True))
    (product,) = (node for node in walk(roots) if node.op == "product")
    assert product.attr == counts

    batch, _, depth, _ = counts
    left, right = interpret(product.inputs, given, {})
    pairs = [np.tensordot(left[i], right[i], depth) for i in np.ndindex(left.shape[:batch])]
    (result,) = interpret(roots, {product: np.reshape(pairs, product.shape)}, {})
    np.testing.assert_allclose(result, np.einsum(equation, *arrays))
