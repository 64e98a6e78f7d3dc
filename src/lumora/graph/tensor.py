"""`Tensor`, the value that users compute with, and `State`, one that outlives a call."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, Self

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import interpreter, primitives, recording
from lumora.graph.device_array import HOST, DeviceArray, to_array, to_capsule
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Index, Shape, count
from lumora.graph.node import VIEWS, AnyArray, Node, make, user_line

# The functions behind `Tensor`'s operators and methods, by name. They are composed in `lumora.ops`,
# which depends on this module and so registers them here when it is imported.
METHODS: dict[str, Callable[..., Any]] = {}


def _method(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **settings: METHODS[name](self, *args, **settings)


def _operator(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A binary operator and its reflected form."""
    return _method(name), lambda self, other: METHODS[name](other, self)


class _UfuncHook:
    """`__array_ufunc__`: the handler of `ops/ufuncs.py` on the class, and None on an instance.

    Ufuncs look on the class. Masked arrays look on the instance, and their operators defer to a
    tensor's only if they find None.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _method("array_ufunc") if instance is None else None


def _stays_lazy(node: Node) -> bool:
    """Views are free, and a broadcast product could be far larger than the sum that follows it."""
    return node.op in VIEWS or (node.op == "mul" and all(x.op == "broadcast" for x in node.inputs))


class Tensor:
    """An immutable array. Inside a trace it is a node, and outside it is evaluated eagerly.

    A `weak` tensor stands for a Python number, and takes the data type of the other operand.
    """

    __slots__ = ("_data", "_node", "weak")
    __array_ufunc__ = _UfuncHook()

    def __init__(self, node: Node, weak: bool = False) -> None:
        self._node: Node | None = node
        self._data: AnyArray | None = None  # See `from_result`.
        self.weak = weak
        if node.inputs and recording.current.get() is None and not _stays_lazy(node):
            self._node = primitives.weight(self._value())

    @property
    def node(self) -> Node:
        if self._node is None:
            assert self._data is not None
            self._node = primitives.weight(self._data)
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node, self._data = node, None

    def _value(self) -> Array:
        if isinstance(self._data, np.ndarray):
            return self._data
        if self.node.op == "weight":
            return self.node.attr.array
        if (value := interpreter.constant_value(self.node)) is not None:
            return value
        advice = "use lm.where in place of `if`, and Lumora's functions in place of NumPy's"
        raise DTypeError(f"a traced tensor has no value yet: {advice} ({user_line()})")

    @property
    def shape(self) -> Shape:
        return self.node.shape if self._data is None else self._data.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype if self._data is None else self._data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return count(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value(), dtype, copy=copy)

    @property
    def __device_array__(self) -> DeviceArray | None:
        data = held_array(self)
        return data if isinstance(data, DeviceArray) else None

    def __dlpack__(self, **options: Any) -> Any:
        return to_capsule(self.__device_array__ or self._value(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (HOST, 0) if self.__device_array__ is None else self.__device_array__.device

    def item(self) -> Any:
        return self._value().item()

    def tolist(self) -> Any:
        return self._value().tolist()

    def __bool__(self) -> bool:
        return bool(self._value())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __len__(self) -> int:
        size = self.shape[0] if self.shape else None
        if not isinstance(size, int):
            raise DTypeError(f"len: {self.shape} has no fixed length ({user_line()})")
        return size

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if recording.current.get() is not None:
            return f"Tensor(shape={self.shape}, dtype={self.dtype})"
        return f"Tensor({np.array2string(self._value(), prefix='Tensor(')}, dtype={self.dtype})"

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("pow")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __eq__: Any = _method("equal")
    __ne__: Any = _method("not_equal")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
    __getitem__ = _method("getitem")
    __setitem__ = _method("setitem_method")
    __index__: Any = _method("index_method")
    __array_namespace__: Any = _method("namespace")
    to_device = _method("to_device")
    astype = _method("astype")
    reshape = _method("reshape_method")
    transpose = _method("transpose_method")
    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    max, min = _method("max"), _method("min")
    any, all = _method("any"), _method("all")
    T = property(_method("transpose_method"))
    mT = property(_method("matrix_transpose"))  # noqa: N815
    device: Any = property(_method("device_of"))
    at = property(_method("at"))


def from_result(array: AnyArray) -> Tensor:
    """A program's result. Its node is made on first use, since most results never need one."""
    tensor = Tensor.__new__(Tensor)
    tensor._node, tensor._data, tensor.weak = None, array, False
    return tensor


def held_array(x: Tensor) -> AnyArray | None:
    """The array that `x` stands for, unless it is traced or has yet to be computed."""
    if x._data is not None:
        return x._data
    return x.node.attr.data if x.node.op == "weight" else None


class State:
    """A mutable tensor that lasts from call to call. Read and assign `value`, in or out of a trace.

    It has a copy on the host and one on each device that has used it. Only one is current, so the
    value stays on a device until it is needed elsewhere.
    """

    def __init__(self, initial: Any) -> None:
        array = to_array(initial) if hasattr(initial, "shape") else np.asarray(initial)
        self.array = np.array(array, order="C")

    @property
    def array(self) -> Array:
        return self._move(self._host)

    @array.setter
    def array(self, array: Array) -> None:
        self._host = array
        self.latest: AnyArray = array  # For back ends: the copy that is up to date.
        self._copies: dict[str, AnyArray] = {}
        self._is_untouched = False  # Whether it is from `zeros`, and nothing has used it.

    def _move(self, copy: Any) -> Any:
        """Bring `copy` up to date, and make it the current one."""
        self._is_untouched = False
        if copy is not self.latest:
            copy[...] = np.asarray(self.latest)
            self.latest = copy
        return copy

    def on(
        self, device: str, hold: Callable[[Array], Any], zeros: Callable[..., Any] | None = None
    ) -> Any:
        """For back ends: the current value in the memory of `device`.

        `hold` allocates that memory from the host's array, the first time that the device asks.
        `zeros(shape, dtype)` is called instead if the state is still all zeros.
        """
        if zeros and self._is_untouched:
            self.latest = self._copies[device] = zeros(self._host.shape, self._host.dtype)
        if device not in self._copies:
            self._copies[device] = hold(self._host)
        return self._move(self._copies[device])

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: Any) -> Self:
        """Zeros that take memory only where they are written."""
        state, dtype = cls(0), np.dtype(dtype)
        pages = mmap.mmap(-1, max(prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE)
        state.array = np.frombuffer(pages, dtype, prod(shape)).reshape(shape)
        state._is_untouched = True
        return state

    @property
    def _node(self) -> Node:
        return make("state", (), self._host.dtype, self._host.shape, self)

    @property
    def value(self) -> Tensor:
        if (trace := recording.current.get()) is None:
            return Tensor(primitives.weight(self.array.copy()))
        return Tensor(trace.updates.get(self._node, self._node))

    @value.setter
    def value(self, value: Any) -> None:
        new, old = METHODS["assigned"](value, self._host.dtype), self._host
        message = f"State: holds {old.dtype}{old.shape}, and cannot take {new.dtype}{new.shape}"
        primitives.check((new.dtype, new.shape) == (old.dtype, old.shape), message)
        if (trace := recording.current.get()) is None:
            old[...] = np.asarray(new)
            self.latest, self._is_untouched = old, False
        else:
            trace.updates[self._node] = new.node
