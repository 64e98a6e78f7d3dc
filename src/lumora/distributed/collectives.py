"""All-reduce, all-gather, broadcast, send and receive on MPI, for host and device arrays."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

import lumora as lm
from lumora.distributed.world import world
from lumora.graph import DeviceArray, to_memory

# Large enough to hide a message's latency, and small enough that the packed copy costs little.
_BUCKET_BYTES = 32 << 20
_TAG_LIMIT = 32767  # The MPI standard guarantees tags up to this.
_MIN_DEVICE_BYTES = 256  # All smaller buffers share one size, and so one allocating program.
RankArray = Any  # A NumPy array or a `DeviceArray`.


def is_cuda_aware(mpi: Any) -> bool:
    """MPICH and Open MPI both have this function, if they were built with CUDA support."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query() == 1)


class Communicator:
    """Non-blocking communication: the array that a method returns is filled in after `wait`.

    `groups` has an MPI communicator for each mesh axis. `sent` counts the bytes that this rank has
    contributed along each axis, and `messages` their number.
    """

    def __init__(self, groups: Mapping[str, Any], device: str) -> None:
        self._mpi, self._groups, self._device = world().mpi, groups, device
        self._uses_device_buffers = device.startswith("cuda") and is_cuda_aware(self._mpi)
        # Each request is kept with its buffer, which must outlive it.
        self._pending: list[tuple[Any, RankArray]] = []
        self._sends: list[tuple[Any, RankArray]] = []
        self.sent, self.messages = Counter[str](), Counter[str]()

    def all_reduce(self, axis: str, arrays: Sequence[RankArray]) -> list[RankArray]:
        """Host arrays are packed in buckets, so that many small ones share one message."""
        group, sums = self._groups[axis], {}
        arrays = [self._buffer(x) for x in arrays]
        for bucket in _buckets(arrays):
            first = arrays[bucket[0]]
            datatype = self._mpi.Datatype.fromcode(first.dtype.char)
            if len(bucket) == 1:
                sent, total = first, self._empty(first.shape, first.dtype)
                sums[bucket[0]] = total
                request = group.Iallreduce(*([self._bytes(x), datatype] for x in (sent, total)))
            else:
                sent = np.concatenate([arrays[i] for i in bucket], axis=None)
                request = group.Iallreduce(self._mpi.IN_PLACE, [sent, datatype])
                ends = np.cumsum([arrays[i].size for i in bucket])
                for i, flat in zip(bucket, np.split(sent, ends[:-1]), strict=True):
                    sums[i] = flat.reshape(arrays[i].shape)
            self._pending.append((request, self._count(axis, sent)))
        return [sums[i] for i in range(len(arrays))]

    def all_gather(self, axis: str, array: RankArray) -> RankArray:
        group, array = self._groups[axis], self._count(axis, self._buffer(array))
        gathered = self._empty((group.size, *array.shape), array.dtype)
        self._pending.append((group.Iallgather(self._bytes(array), self._bytes(gathered)), array))
        return gathered

    def send(self, array: RankArray, stage: int, tag: int) -> None:
        """`wait` skips sends by default: the receiver may be busy with an earlier microbatch."""
        array = self._count("pipeline", self._buffer(array))
        self._sends = [(request, sent) for request, sent in self._sends if not request.Test()]
        request = self._groups["pipeline"].Isend(self._bytes(array), stage, tag % _TAG_LIMIT)
        self._sends.append((request, array))

    def receive(self, shape: tuple[int, ...], dtype: Any, stage: int, tag: int) -> RankArray:
        array = self._empty(shape, dtype)
        request = self._groups["pipeline"].Irecv(self._bytes(array), stage, tag % _TAG_LIMIT)
        self._pending.append((request, array))
        return array

    def broadcast(self, own: RankArray, shape: Any, dtype: Any, stage: int) -> RankArray:
        """The array that `stage` gives as its `own`, on every stage."""
        group = self._groups["pipeline"]
        if group.size == 1:
            return own
        if group.rank == stage:
            array = self._count("pipeline", self._buffer(own))
        else:
            array = self._empty(shape, dtype)
        self._pending.append((group.Ibcast(self._bytes(array), stage), array))
        return array

    def any_rank(self, condition: bool, within_stage: bool = False) -> bool:
        """Whether `condition` holds on any rank of the job, or of this stage. It blocks."""
        flag = np.array(condition, np.uint8)
        groups = [self._groups["data"], self._groups["tensor"]] if within_stage else [world().all]
        for group in groups:
            world().wait([group.Iallreduce(self._mpi.IN_PLACE, flag, self._mpi.MAX)])
        return bool(flag)

    def wait(self, with_sends: bool = False) -> None:
        if with_sends:
            self._pending, self._sends = self._pending + self._sends, []
        world().wait([request for request, _ in self._pending])
        self._pending = []

    def _count(self, axis: str, array: RankArray) -> RankArray:
        self.sent[axis] += array.nbytes
        self.messages[axis] += 1
        return array

    def _buffer(self, array: RankArray) -> RankArray:
        """The array in contiguous memory that MPI can read."""
        is_on_device = isinstance(array, DeviceArray) and array.link
        if self._uses_device_buffers and is_on_device and not array.strides:
            array.link.synchronize()  # MPI does not wait for a kernel that is still writing it.
            return array
        return np.asarray(array, order="C")

    def _bytes(self, array: RankArray) -> Any:
        if isinstance(array, DeviceArray):
            return self._mpi.buffer.fromaddress(array.address, array.nbytes)
        return array.reshape(-1).view(np.uint8)

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> RankArray:
        if not self._uses_device_buffers:
            return np.empty(shape, dtype)
        # Each size compiles a program, so sizes are rounded up to a power of two.
        size = 1 << (max(prod(shape) * dtype.itemsize, _MIN_DEVICE_BYTES) - 1).bit_length()
        array: RankArray = to_memory(_device_allocator(self._device)(size))
        return self._buffer(replace(array, shape=shape, dtype=dtype))


@cache
def _device_allocator(device: str) -> Any:
    return lm.compile(lambda size: lm.zeros(size, dtype=lm.uint8), device=device, search=0)


def _buckets(arrays: Sequence[RankArray]) -> Iterator[list[int]]:
    """The positions of the arrays that share each message. They have one data type."""
    open_buckets, filled_bytes = defaultdict[Any, list[int]](list), Counter[Any]()
    for i, x in enumerate(arrays):
        if isinstance(x, DeviceArray):
            yield [i]
            continue
        if open_buckets[x.dtype] and filled_bytes[x.dtype] + x.nbytes > _BUCKET_BYTES:
            yield open_buckets.pop(x.dtype)
            filled_bytes[x.dtype] = 0
        open_buckets[x.dtype].append(i)
        filled_bytes[x.dtype] += x.nbytes
    yield from open_buckets.values()
