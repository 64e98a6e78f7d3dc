"""The samples of PyTorch's OpInfo and ModuleInfo tables, each as a function of flat tensors."""

import random
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.testing._internal import common_methods_invocations as operations
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

DEFAULT_TOLERANCE = (1.3e-6, 1e-5)  # The relative and absolute one of `assert_close` for float32.
# For each mode of a module: whether it is in training, and whether gradients are taken.
MODES = {"train": (True, True), "eval": (False, True), "no_grad": (False, False)}


@dataclass
class Sample:
    """`function` takes `tensors`, and returns a list of results. `given` is as the table has it."""

    entry: str
    label: str
    function: Callable[..., list[Any]]
    tensors: list[torch.Tensor]
    tolerance: tuple[float, float]
    given: Any = None
    has_gradients: bool = False

    def __str__(self) -> str:
        return f"{self.entry}[{self.label}]"

    def evaluate(self, function: Callable[..., Any], dtype: Any = torch.float32) -> list[Any]:
        """The results of `function`, then any gradients, then the inputs, which it may update."""
        inputs = [_fresh(x, dtype) for x in self.tensors]
        with torch.set_grad_enabled(self.has_gradients):
            results = list(function(*inputs))
        outputs = [y for y in results if getattr(y, "requires_grad", False)]
        if self.has_gradients and outputs:
            seeded = torch.Generator().manual_seed(0)
            cotangents = [torch.randn(y.shape, generator=seeded).to(y.dtype) for y in outputs]
            leaves = [x for x in inputs if x.requires_grad]
            results += torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
        return [x.detach() if torch.is_tensor(x) else x for x in (*results, *inputs)]


def _fresh(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    """A copy with the same strides and offset, in which float32 becomes `dtype`."""
    if x.layout != torch.strided:
        return x
    memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    memory = memory.to(dtype if x.dtype == torch.float32 else x.dtype, copy=True)
    copy = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.detach().requires_grad_(x.requires_grad)


def _flat(function: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """`function(*args, **kwargs)` as a function of the tensors among them, and those tensors."""
    leaves, spec = pytree.tree_flatten((args, kwargs), lambda x: isinstance(x, torch.Size))
    positions = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]

    def call(*tensors: Any) -> list[Any]:
        filled = list(leaves)
        for i, x in zip(positions, tensors, strict=True):
            filled[i] = x
        args, kwargs = pytree.tree_unflatten(filled, spec)
        return pytree.tree_leaves(function(*args, **kwargs))

    return call, [leaves[i] for i in positions]


def _tolerance(entry: Any) -> tuple[float, float]:
    """The widest that the entry declares for float32 on the CPU, in any of PyTorch's tests."""
    rtol, atol = DEFAULT_TOLERANCE
    for item in entry.decorators:
        on_cpu = getattr(item, "device_type", None) in (None, "cpu")
        for decorator in getattr(item, "decorators", [item]) if on_cpu else ():
            found = getattr(decorator, "d", {}).get(torch.float32, 0)
            rtol = max(rtol, getattr(found, "rtol", 0))
            atol = max(atol, getattr(found, "atol", found))
    return rtol, atol


def _some(items: Sequence[Any], count: int | None, seed: Any) -> list[tuple[int, Any]]:
    """At most `count` of the items, each with its position."""
    count = len(items) if count is None else min(count, len(items))
    return [(i, items[i]) for i in sorted(random.Random(seed).sample(range(len(items)), count))]


def _unseeded(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def operation_samples(
    only: str = "", entries: int | None = None, samples: int | None = None, seed: int = 0
) -> Iterator[Sample]:
    table = [op for op in operations.op_db if torch.float32 in op.supported_dtypes("cpu")]
    # The table seeds the generator inside random operations, which cannot be traced.
    with patch.object(operations, "wrapper_set_seed", _unseeded), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _, op in _some([op for op in table if re.search(only, op.full_name)], entries, seed):
            torch.manual_seed(0)
            every = list(op.sample_inputs_func(op, "cpu", torch.float32, False))
            for i, given in _some(every, samples, f"{seed} {op.full_name}"):
                function, tensors = _flat(op.op, (given.input, *given.args), given.kwargs)
                yield Sample(op.full_name, str(i), function, tensors, _tolerance(op), given)


def module_samples(
    only: str = "", entries: int | None = None, samples: int | None = None, seed: int = 0
) -> Iterator[Sample]:
    for _, entry in _some([x for x in module_db if re.search(only, x.name)], entries, seed):
        for mode, (training, gradients) in MODES.items():
            torch.manual_seed(0)
            settings = {"device": "cpu", "dtype": torch.float32, "training": training}
            every = entry.module_inputs_func(entry, requires_grad=gradients, **settings)
            every = [x for x in every if x.forward_input is not None]
            for i, given in _some(every, samples, f"{seed} {entry.name} {mode}"):
                torch.manual_seed(i)
                function, tensors = _module_function(entry.module_cls, given, training)
                label, tolerance = f"{mode} {i}", _tolerance(entry)
                yield Sample(entry.name, label, function, tensors, tolerance, given, gradients)


def _module_function(kind: Any, given: Any, training: bool) -> Any:
    """The module as a function of its parameters, its buffers and its arguments."""
    built, call = given.constructor_input, given.forward_input
    module = kind(*deepcopy(built.args), **built.kwargs).float().train(training)
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        module(*call.args, **call.kwargs)
    state = dict(module.named_parameters()) | dict(module.named_buffers())

    def forward(state: Any, args: Any, kwargs: Any) -> Any:
        return torch.func.functional_call(module, state, args, kwargs)

    return _flat(forward, (state, tuple(call.args), call.kwargs), {})
