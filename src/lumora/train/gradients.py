"""`grad`, `vjp` and their relatives, as in JAX, for functions of trees of tensors.

These functions flatten the trees and check the user's arguments. `backward.py` differentiates.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import SourceLine, primitives, rebuild, trees, walk
from lumora.graph.primitives import check
from lumora.train import backward
from lumora.train.trees import map_tree

Function = Callable[..., Any]


def vjp(fn: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents.

    With `has_aux`, `fn` returns `(output, aux)`, and `aux` is returned as a third item.
    """
    is_eager = (lm.zeros(()) + 1).node.op == "weight"  # Outside a trace, operations run at once.
    if is_eager:  # Copy NumPy arguments, which the caller may overwrite before the pullback runs.
        primals = map_tree(lm.asarray, primals)
    pullbacks, snapshots = [], {}

    def forward() -> tuple[Any, Any]:
        output, aux, pullback = _tree_vjp("vjp", fn, primals, has_aux)
        pullbacks.append(pullback)
        if is_eager:  # The pullback runs later, but must see each state as it is now.
            nodes = walk(x.node for x in _flatten(output)[0])
            snapshots.update({x: x.attr.array.copy() for x in nodes if x.op == "state"})
        return output, aux

    @_traced
    def pullback(cotangent: Any) -> Any:
        leaves, structure = _flatten(pullbacks[0](cotangent))
        frozen = {state: lm.asarray(array).node for state, array in snapshots.items()}
        return trees.unflatten(structure, map(lm.Tensor, rebuild([x.node for x in leaves], frozen)))

    output, aux = _traced(forward)()
    return (output, pullback, aux) if has_aux else (output, pullback)


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that returns `fn`'s scalar value, and its gradient by the arguments at `argnums`.

    With `has_aux`, `fn` returns a pair, of which only the first item is differentiated.
    """
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn, updated=())
    @_traced
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        message = f"grad: argnums {argnums} does not pick from {len(args)} positional argument(s)"
        check(len(set(positions)) == len(numbers), message, DTypeError)

        def partial(*primals: Any) -> Any:
            arguments = dict(enumerate(args)) | dict(zip(positions, primals, strict=True))
            return fn(*arguments.values(), **kwargs)

        primals = tuple(args[i] for i in positions)
        value, aux, pullback = _tree_vjp("grad", partial, primals, has_aux)
        is_scalar = isinstance(value, lm.Tensor) and not value.shape and backward.is_float(value)
        check(is_scalar, f"grad: needs one float as the result, not {value}", DTypeError)
        with SourceLine(value.node.line, "gradient"):
            seed = lm.ones_like(value)
        gradients = pullback(seed)
        result = (value, aux) if has_aux else value
        return result, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """As `value_and_grad`, without the value. With `has_aux` it returns `(gradient, aux)`."""

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradients = value_and_grad(fn, argnums, has_aux)(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return differentiated


def stop_gradient(tree: Any, /) -> Any:
    """The same values, which differentiation treats as constants."""
    leaves, structure = _flatten(tree)
    stopped = (primitives.call((backward.STOP,), x.node, ()) for x in leaves)
    return trees.unflatten(structure, map(lm.Tensor, stopped))


def custom_gradient(fn: Function, /) -> Function:
    """Give a function its own VJP: `fn` returns its output and a pullback.

    The pullback takes the output's cotangent. If there are several arguments it returns a tuple,
    with None for any that has no gradient. Keyword arguments and closed-over values get none.
    """

    @functools.wraps(fn, updated=())
    @_traced
    def with_custom_vjp(*args: Any, **kwargs: Any) -> Any:
        returned = fn(*args, **kwargs)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        message = "custom_gradient: the function must give its result and a function"
        check(is_pair, message, DTypeError)
        (outputs, structure), pullback = _flatten(returned[0]), returned[1]

        # The pullback is traced now, on placeholders. They depend on the outputs and arguments,
        # so that `vmap` and `scan` transform them along with those.
        related = outputs + [x for x in trees.flatten(args)[0] if isinstance(x, lm.Tensor)]
        placeholders = [backward.unique(backward.CUSTOM_COTANGENT, y, related) for y in outputs]
        gradients = pullback(trees.unflatten(structure, placeholders))
        gradients = (gradients,) if len(args) == 1 else gradients
        has_all = isinstance(gradients, tuple) and len(gradients) == len(args)
        check(has_all, f"custom_gradient: needs a tuple of {len(args)} gradients", DTypeError)

        operands = [x.node for x in placeholders]
        for argument, gradient in zip(args, gradients, strict=True):
            if gradient is not None:
                cotangents = _flatten_cotangent("custom_gradient", gradient, argument)
                for leaf, cotangent in zip(_flatten(argument)[0], cotangents, strict=True):
                    operands += [leaf.node, cotangent.node]
        rule = primitives.call((backward.CUSTOM_VJP, len(outputs)), lm.zeros(()).node, operands)
        label = backward.CUSTOM_OUTPUT
        marked = (primitives.call((label, i), y.node, [rule]) for i, y in enumerate(outputs))
        return trees.unflatten(structure, map(lm.Tensor, marked))

    return with_custom_vjp


def _traced(function: Function) -> Function:
    """Differentiation needs a graph. So outside `compile`, trace the call and interpret it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return lm.compile(lambda: function(*args, **kwargs), device="reference")()

    return call


def _tree_vjp(name: str, fn: Function, primals: Any, has_aux: bool) -> tuple[Any, Any, Function]:
    """`fn`'s output, its aux or None, and its pullback. `name` is the caller's, for errors."""
    arguments, argument_structure = _flatten(primals)
    for x in arguments:
        message = f"{name}: cannot differentiate by a tensor of {x.dtype}: cast it, or leave it out"
        check(backward.is_float(x), message, DTypeError)
    structure: trees.Structure = None

    def flat_fn(*leaves: lm.Tensor) -> list[lm.Tensor]:
        nonlocal structure
        returned = fn(*trees.unflatten(argument_structure, leaves))
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        check(is_pair or not has_aux, f"{name}: has_aux needs a pair as the result", DTypeError)
        results, structure = _flatten(returned if has_aux else (returned, None))
        return results

    results, flat_pullback = backward.flat_vjp(flat_fn, arguments)

    def pullback(cotangent: Any) -> Any:
        cotangents = _flatten_cotangent(name, cotangent, trees.unflatten(structure, results)[0])
        for_aux = [None] * (len(results) - len(cotangents))
        return trees.unflatten(argument_structure, flat_pullback([*cotangents, *for_aux]))

    output, aux = trees.unflatten(structure, results)
    return output, aux, pullback


def _flatten(tree: Any) -> tuple[list[lm.Tensor], trees.Structure]:
    leaves, structure = trees.flatten(tree)
    return [lm.asarray(leaf) for leaf in leaves], structure


def _flatten_cotangent(name: str, cotangent: Any, value: Any) -> list[lm.Tensor]:
    """The leaves of `cotangent`, which must have the shapes and nesting of `value`."""
    (leaves, structure), (values, value_structure) = _flatten(cotangent), _flatten(value)
    shapes, expected = [x.shape for x in leaves], [x.shape for x in values]
    check(shapes == expected, f"{name}: needs gradients of the shapes {expected}, not {shapes}")
    check(structure == value_structure, f"{name}: the gradients are not nested like their values")
    return leaves
