"""`Trainer`: forward, backward and update compiled as one program that updates in place."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import SourceLine, primitives, trees
from lumora.train import checkpoints
from lumora.train.gradients import value_and_grad
from lumora.train.optimizers import Optimizer, widen, zero_accumulators
from lumora.train.trees import map_tree


class Trainer:
    """Minimises `loss(params, *batch)`, starting from a copy of `params`.

    A loss with a keyword-only parameter `key` gets a new random key for each batch. If `statistics`
    are given, it gets them under that name too, and returns `(loss, new statistics)`.
    `accumulate` splits each batch into that many microbatches along its first axis, and averages
    their gradients. The other options are those of `lm.compile`.

    `states` is the tree of `lm.State` that a checkpoint holds. `new_state` makes each of them.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        optimizer: Optimizer,
        *,
        statistics: Any = None,
        accumulate: int = 1,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise lm.LumoraError(f"accumulate must be a positive integer, not {accumulate!r}")
        self._loss, self._optimizer, self._microbatches = loss, optimizer, accumulate
        parameters = inspect.signature(loss).parameters
        key = parameters.get("key")
        self._takes_key = key is not None and key.kind is key.KEYWORD_ONLY
        if options.get("dynamic") is not None:
            marks = _dynamic_by_position(options["dynamic"], list(parameters)[1:])
            options["dynamic"] = {"batch": marks}
        self._compiled = lm.compile(self._step, **options)
        initial = {
            "params": params,
            "optimizer": optimizer.init(params),
            "statistics": statistics,
            "step": lm.zeros((), dtype=lm.int64),
            "key": lm.random.key(seed),
        }
        self.states = map_tree(self.new_state, initial)

    def step(self, *batch: Any) -> lm.Tensor:
        """Take one step, and return the loss from before it."""
        return self._compiled(*batch)

    def report(self, *batch: Any) -> Any:
        """The compiler's report for batches like this one. It takes no step."""
        return self._compiled.report(*batch)

    def tune(self, seconds: float, /, *batch: Any) -> None:
        """Autotune for that many more seconds. It takes no step."""
        self._compiled.tune(seconds, *batch)

    def timeline(self, *batch: Any) -> Any:
        """Take one step, and return what each worker thread did when."""
        return self._compiled.timeline(*batch)

    @property
    def params(self) -> Any:
        """A copy of the parameters. A compiled function reads the current ones at each call."""
        return _read(self.states["params"])

    @property
    def statistics(self) -> Any:
        """The statistics, in the same way as `params`."""
        return _read(self.states["statistics"])

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self.states["step"].value)

    def save(self, path: checkpoints.PathLike) -> None:
        """Write all that the next step depends on, except the loss, settings and data."""
        checkpoints.save(path, self._arrays())

    def restore(self, path: checkpoints.PathLike) -> None:
        """Resume from what `save` wrote. A file that does not fit changes nothing."""
        _write(self.states, checkpoints.load(path, self._arrays()))

    def new_state(self, initial: Any) -> lm.State:
        """A state with a copy of `initial`. A subclass may keep its states in another way."""
        return lm.State(lm.asarray(initial))

    def _arrays(self) -> Any:
        return map_tree(lambda state: state.array, self.states)

    def _step(self, *batch: Any) -> lm.Tensor:
        old = _read(self.states)
        key = lm.random.fold_in(old["key"], old["step"])
        compute = self._gradients if self._microbatches == 1 else self._accumulated_gradients
        loss, gradients, statistics = compute(old["params"], old["statistics"], key, batch)
        params, moments = self._optimizer.update(old["params"], gradients, old["optimizer"])
        new = {"params": params, "optimizer": moments, "statistics": statistics}
        with SourceLine(role="step count"):
            new["step"] = old["step"] + 1
        _write(self.states, old | new)
        return loss

    def _gradients(self, params: Any, statistics: Any, key: Any, batch: Any) -> Any:
        """The loss, its gradients and the new statistics."""
        extras = {"key": key} if self._takes_key else {}
        if statistics is None:
            return *value_and_grad(self._loss)(params, *batch, **extras), None
        loss_and_grad = value_and_grad(self._loss, has_aux=True)
        (loss, new), gradients = loss_and_grad(params, *batch, statistics=statistics, **extras)
        # The loss may order its keys differently, but a scan's carry must keep its structure.
        return loss, gradients, map_tree(lambda _, value: value, statistics, new)

    def _accumulated_gradients(self, params: Any, statistics: Any, key: Any, batch: Any) -> Any:
        """As `_gradients`, averaged in a scan over microbatches. Scalar arguments are shared."""
        leaves, structure = trees.flatten(batch)
        has_rows = [i for i, x in enumerate(leaves) if isinstance(x, lm.Tensor) and x.ndim]
        microbatches = {i: self._split_batch(leaves[i]) for i in has_rows}

        def accumulate(carry: Any, row: Any) -> tuple[Any, lm.Tensor]:
            (total, statistics), (key, arrays) = carry, row
            microbatch = trees.unflatten(structure, (dict(enumerate(leaves)) | arrays).values())
            loss, gradients, statistics = self._gradients(params, statistics, key, microbatch)
            total = map_tree(lambda t, g: t + widen(g) / self._microbatches, total, gradients)
            return (total, statistics), loss

        initial = zero_accumulators(params), statistics
        keys = lm.random.split(key, self._microbatches)
        (gradients, statistics), losses = lm.scan(accumulate, initial, (keys, microbatches))
        return losses.mean(), gradients, statistics

    def _split_batch(self, x: lm.Tensor) -> lm.Tensor:
        size, count = x.shape[0], self._microbatches
        message = f"accumulate: cannot split the first axis of {x.shape} into {count} equal parts"
        primitives.check(isinstance(size, int) and size % count == 0, message)
        return x.reshape(count, size // count, *x.shape[1:])


def _read(states: Any) -> Any:
    return map_tree(lambda state: state.value, states)


def _write(states: Any, values: Any) -> None:
    map_tree(lambda state, value: setattr(state, "value", value), states, values)


def _dynamic_by_position(dynamic: Any, names: list[str]) -> list[Any]:
    """`dynamic` as a list. Users key it by the loss's parameter `names`, or by position."""
    marks = dynamic if isinstance(dynamic, Mapping) else trees.children(dynamic)
    if marks is None or not all(isinstance(key, int) or key in names for key in marks):
        raise DTypeError(f"dynamic: give marks by name or position, for the parameters {names}")
    positional = {key if isinstance(key, int) else names.index(key): x for key, x in marks.items()}
    return [positional.get(i) for i in range(max(positional, default=0) + 1)]
