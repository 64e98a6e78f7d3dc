"""Gradients of functions of trees of tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives, rebuild, trees, walk
from lumora.train import backward

Function = Callable[..., Any]


def _traced(function: Callable[[], Any]) -> Any:
    """Outside `compile`, the function is traced all the same, and its graph is run at once."""
    return lm.compile(function, device="reference")()


def _tensors(tree: Any) -> tuple[list[lm.Tensor], trees.Structure]:
    leaves, structure = trees.flatten(tree)
    return [lm.asarray(leaf) for leaf in leaves], structure


def _floats(name: str, tree: Any) -> tuple[list[lm.Tensor], trees.Structure]:
    leaves, structure = _tensors(tree)
    for x in leaves:
        message = f"{name}: cannot differentiate by a tensor of {x.dtype}: cast it, or leave it out"
        primitives.check(backward.is_float(x), message, DTypeError)
    return leaves, structure


def _matching(name: str, given: Any, like: list[lm.Tensor], structure: Any) -> list[lm.Tensor]:
    leaves, found = _tensors(given)
    shapes, wanted = ([x.shape for x in xs] for xs in (leaves, like))
    primitives.check(
        shapes == wanted, f"{name}: needs gradients of the shapes {wanted}, not {shapes}"
    )
    primitives.check(found == structure, f"{name}: the gradients are nested in another way")
    return leaves


def _linearise(name: str, fn: Function, primals: Any, has_aux: bool) -> tuple[Any, Any, Function]:
    """The result, what came beside it, and the pullback."""
    arguments, argument_tree = _floats(name, primals)
    trees_found = []

    def flat(*leaves: lm.Tensor) -> list[lm.Tensor]:
        returned = fn(*trees.unflatten(argument_tree, leaves))
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        primitives.check(
            is_pair or not has_aux, f"{name}: has_aux needs a pair as the result", DTypeError
        )
        results, structure = _tensors(tuple(returned) if has_aux else (returned, None))
        trees_found.append(structure)
        return results

    results, pull = backward.linearise(flat, arguments)
    result, aux = trees.unflatten(trees_found[0], results)
    outputs, structure = _tensors(result)

    def pullback(gradient: Any) -> Any:
        given = _matching(name, gradient, outputs, structure)
        return trees.unflatten(argument_tree, pull([*given, *[None] * (len(results) - len(given))]))

    return result, aux, pullback


def vjp(fn: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from its gradient to a tuple of theirs. Then any `aux`."""
    pullbacks, snapshots = [], {}

    def forward() -> tuple[Any, Any]:
        result, aux, pullback = _linearise("vjp", fn, primals, has_aux)
        pullbacks.append(pullback)
        nodes = walk(x.node for x in _tensors(result)[0])
        snapshots.update({x: x.attr.array.copy() for x in nodes if x.op == "state" and is_eager})
        return result, aux

    def pullback(gradient: Any) -> Any:
        """Called eagerly, it must see each state as it was."""
        leaves, structure = _tensors(pullbacks[0](gradient))
        before = {state: lm.asarray(array).node for state, array in snapshots.items()}
        return trees.unflatten(structure, map(lm.Tensor, rebuild([x.node for x in leaves], before)))

    is_eager = (lm.zeros(()) + 1).node.op == "weight"  # Then an operation gives its value at once.
    result, aux = _traced(forward)
    return result, lambda gradient: _traced(lambda: pullback(gradient)), *[aux] * has_aux


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `fn`'s scalar result, and its gradient by the arguments at `argnums`.

    With `has_aux`, `fn` gives a pair, of which only the first is differentiated.
    """
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    def both(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        places = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        message = f"grad: argnums {argnums} does not pick from {len(args)} positional argument(s)"
        primitives.check(len({*places}) == len(numbers), message, DTypeError)

        def partial(*varied: Any) -> Any:
            given = dict(enumerate(args)) | dict(zip(places, varied, strict=True))
            return fn(*given.values(), **kwargs)

        value, aux, pullback = _linearise("grad", partial, tuple(args[i] for i in places), has_aux)
        is_scalar = isinstance(value, lm.Tensor) and not value.shape and backward.is_float(value)
        primitives.check(is_scalar, f"grad: needs one float as the result, not {value}", DTypeError)
        gradients = pullback(lm.ones_like(value))
        return (value, aux) if has_aux else value, gradients[0] if isinstance(
            argnums, int
        ) else gradients

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return _traced(lambda: both(args, kwargs))

    return function


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """As `value_and_grad`, without the value. With `has_aux` it gives `(gradient, aux)`."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return function


def stop_gradient(tree: Any, /) -> Any:
    """The same values, which count as constants."""
    leaves, structure = _tensors(tree)
    stopped = (primitives.call((backward.STOP,), x.node, ()) for x in leaves)
    return trees.unflatten(structure, map(lm.Tensor, stopped))


def custom_gradient(fn: Function, /) -> Function:
    """`fn` gives its result, and a function from that result's gradient to its arguments'.

    That one gives a tuple if there are several arguments, with None for any that has no gradient.
    Keyword arguments, and whatever `fn` closes over, get none.
    """

    def marked(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = fn(*args, **kwargs)
        is_pair = isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])
        message = "custom_gradient: the function must give its result and a function"
        primitives.check(is_pair, message, DTypeError)
        results, structure = _tensors(returned[0])
        # These stand for the results' gradients. As ordinary nodes, `vmap` and `scan` carry them.
        related = results + [x for x in trees.flatten(args)[0] if isinstance(x, lm.Tensor)]
        stand_ins = [backward.unique(backward.CUSTOM_GRADIENT, y, related) for y in results]
        found = returned[1](trees.unflatten(structure, stand_ins))
        found = (found,) if len(args) == 1 else found
        message = f"custom_gradient: needs a tuple of {len(args)} gradients"
        primitives.check(isinstance(found, tuple) and len(found) == len(args), message, DTypeError)
        operands = list(stand_ins)
        for argument, gradient in zip(args, found, strict=True):
            if gradient is not None:
                leaves, nesting = _tensors(argument)
                pairs = zip(
                    leaves, _matching("custom_gradient", gradient, leaves, nesting), strict=True
                )
                operands += [x for pair in pairs for x in pair]
        label, nodes = (backward.CUSTOM, len(results)), [x.node for x in operands]
        hub = primitives.call(label, lm.zeros(()).node, nodes)
        outputs = (
            primitives.call((backward.CUSTOM_RESULT, i), y.node, [hub])
            for i, y in enumerate(results)
        )
        return trees.unflatten(structure, map(lm.Tensor, outputs))

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return _traced(lambda: marked(args, kwargs))

    return function
