"""`Trainer`: a whole step of training as one launch, over state that is updated in place."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import lumora as lm
from lumora.errors import DTypeError
from lumora.graph import primitives, trees
from lumora.train import checkpoints
from lumora.train.gradients import value_and_grad
from lumora.train.optimizers import Optimizer, wide_zeros, widened
from lumora.train.trees import map_tree


class Trainer:
    """Minimises `loss(params, *batch)`, starting from a copy of `params`.

    A loss with a keyword-only parameter `key` gets a new random key for each batch. If `statistics`
    are given, it gets them under that name too, and gives `(loss, new statistics)`.
    `accumulate` cuts each batch into that many parts along its first axis, and takes the mean of
    their gradients. The other options are those of `lm.compile`.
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
        self._loss, self._optimizer, self._parts = loss, optimizer, accumulate
        parameters = inspect.signature(loss).parameters
        self._takes_key = "key" in parameters and (
            parameters["key"].kind is inspect.Parameter.KEYWORD_ONLY
        )
        if options.get("dynamic") is not None:
            options["dynamic"] = {"batch": _by_position(options["dynamic"], list(parameters)[1:])}
        self._compiled = lm.compile(self._step, **options)
        start = {
            "params": params,
            "optimizer": optimizer.init(params),
            "statistics": statistics,
            "step": lm.zeros((), dtype=lm.int64),
            "key": lm.random.key(seed),
        }
        self._states = map_tree(self._state, start)

    def step(self, *batch: Any) -> lm.Tensor:
        """Take one step, and give the loss from before it."""
        return self._compiled(*batch)

    def report(self, *batch: Any) -> Any:
        """What was built for batches like this one. It takes no step."""
        return self._compiled.report(*batch)

    def tune(self, seconds: float, /, *batch: Any) -> None:
        """Search for that much longer. It takes no step."""
        self._compiled.tune(seconds, *batch)

    def timeline(self, *batch: Any) -> Any:
        """Take one step, and give what each worker did when."""
        return self._compiled.timeline(*batch)

    @property
    def params(self) -> Any:
        """A copy of the parameters. A compiled function reads the current ones at each call."""
        return _values(self._states["params"])

    @property
    def statistics(self) -> Any:
        """The statistics, in the same way as `params`."""
        return _values(self._states["statistics"])

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._states["step"].value)

    def save(self, path: checkpoints.Place) -> None:
        """Write all that the next step depends on, except the loss, settings and data."""
        checkpoints.save(path, self._arrays())

    def restore(self, path: checkpoints.Place) -> None:
        """Go on from what `save` wrote. A file that does not fit changes nothing."""
        _assign(self._states, checkpoints.load(path, self._arrays()))

    def _state(self, start: Any) -> lm.State:
        return lm.State(lm.asarray(start))

    def _arrays(self) -> Any:
        return map_tree(lambda state: state.array, self._states)

    def _step(self, *batch: Any) -> lm.Tensor:
        now = _values(self._states)
        key = lm.random.fold_in(now["key"], now["step"])
        measure = self._gradients if self._parts == 1 else self._mean_gradients
        loss, gradients, statistics = measure(now["params"], now["statistics"], key, batch)
        params, state = self._optimizer.update(now["params"], gradients, now["optimizer"])
        new = {"params": params, "optimizer": state, "statistics": statistics}
        _assign(self._states, now | new | {"step": now["step"] + 1})
        return loss

    def _gradients(self, params: Any, statistics: Any, key: Any, batch: Any) -> tuple[Any, ...]:
        extras = {"key": key} if self._takes_key else {}
        if statistics is None:
            return *value_and_grad(self._loss)(params, *batch, **extras), None
        both = value_and_grad(self._loss, has_aux=True)
        (loss, new), gradients = both(params, *batch, statistics=statistics, **extras)
        return loss, gradients, map_tree(lambda _, value: value, statistics, new)

    def _mean_gradients(
        self, params: Any, statistics: Any, key: Any, batch: Any
    ) -> tuple[Any, ...]:
        leaves, structure = trees.flatten(batch)
        rows = {
            place: self._cut(x)
            for place, x in enumerate(leaves)
            if isinstance(x, lm.Tensor) and x.ndim
        }

        def add_part(carry: Any, given: Any) -> tuple[Any, lm.Tensor]:
            (total, statistics), (key, part) = carry, given
            batch = trees.unflatten(structure, (dict(enumerate(leaves)) | part).values())
            loss, gradients, statistics = self._gradients(params, statistics, key, batch)
            total = map_tree(lambda a, b: a + widened(b) / self._parts, total, gradients)
            return (total, statistics), loss

        start, keys = (wide_zeros(params), statistics), lm.random.split(key, self._parts)
        (gradients, statistics), losses = lm.scan(add_part, start, (keys, rows))
        return losses.mean(), gradients, statistics

    def _cut(self, x: lm.Tensor) -> lm.Tensor:
        size = x.shape[0]
        message = f"accumulate: cannot cut the first axis of {x.shape} in {self._parts} equal parts"
        primitives.check(isinstance(size, int) and size % self._parts == 0, message)
        return x.reshape(self._parts, size // self._parts, *x.shape[1:])


def _values(states: Any) -> Any:
    return map_tree(lambda state: state.value, states)


def _assign(states: Any, values: Any) -> None:
    map_tree(lambda state, value: setattr(state, "value", value), states, values)


def _by_position(dynamic: Any, names: list[str]) -> list[Any]:
    """Marks for the batch's arguments, which come under the loss's names or `step`'s positions."""
    marks = dynamic if isinstance(dynamic, Mapping) else trees.children(dynamic)
    if marks is None or not all(isinstance(key, int) or key in names for key in marks):
        raise DTypeError(f"dynamic: give marks by name or position, for the parameters {names}")
    placed = {key if isinstance(key, int) else names.index(key): x for key, x in marks.items()}
    return [placed.get(place) for place in range(max(placed, default=0) + 1)]
