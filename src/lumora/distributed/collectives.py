"""Exchanges, carried by MPI."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

import lumora as lm
from lumora.distributed.world import World
from lumora.graph.device_array import DeviceArray, to_memory

BUCKET_BYTES = 32 << 20
_TAGS = 32767  # The fewest that an MPI must have.
Memory = Any  # An array on the host, or on a device.


def is_cuda_aware(mpi: Any) -> bool:
    """MPICH and Open MPI both answer this, if they have it at all."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query() == 1)


class Collectives:
    """Each method starts an exchange and gives its result, which is there after `finish`.

    `sent` counts the bytes that this rank has put in, for each axis of the mesh.
    """

    def __init__(self, world: World, groups: Mapping[str, Any], device: str) -> None:
        self._world, self._groups, self._device = world, groups, device
        self._is_direct = device.startswith("cuda") and is_cuda_aware(world.mpi)
        self._awaited: list[tuple[Any, Memory]] = []
        self._leaving: list[tuple[Any, Memory]] = []
        self.sent, self.messages = Counter[str](), Counter[str]()

    def sums(self, axis: str, arrays: Sequence[Memory]) -> list[Memory]:
        """Arrays on the host go in buckets, so that many small ones pay for one message."""
        mpi, group, results = self._world.mpi, self._groups[axis], {}
        arrays = [*map(self._reachable, arrays)]
        for bucket in _buckets(arrays):
            first, *others = (arrays[i] for i in bucket)
            kind = mpi.Datatype.fromcode(first.dtype.char)
            if not others:
                results[bucket[0]] = total = self._empty(first.shape, first.dtype)
                request = group.Iallreduce([self._bytes(first), kind], [self._bytes(total), kind])
            else:
                first = total = np.concatenate([first, *others], axis=None)
                request = group.Iallreduce(mpi.IN_PLACE, [total, kind])
                ends = np.cumsum([arrays[i].size for i in bucket])
                for i, flat in zip(bucket, np.split(total, ends[:-1]), strict=True):
                    results[i] = flat.reshape(arrays[i].shape)
            self._awaited.append((request, self._counted(axis, first)))
        return [results[i] for i in range(len(arrays))]

    def stack(self, axis: str, array: Memory) -> Memory:
        group, array = self._groups[axis], self._reachable(array)
        every = self._empty((group.size, *array.shape), array.dtype)
        request = group.Iallgather(self._bytes(array), self._bytes(every))
        self._awaited.append((request, self._counted(axis, array)))
        return every

    def send(self, array: Memory, stage: int, tag: int) -> None:
        """Not even `finish` waits for it: the next stage may be busy with an earlier batch."""
        array = self._counted("pipeline", self._reachable(array))
        self._leaving = [pair for pair in self._leaving if not pair[0].Test()]
        request = self._groups["pipeline"].Isend(self._bytes(array), stage, tag % _TAGS)
        self._leaving.append((request, array))

    def receive(self, shape: tuple[int, ...], dtype: Any, stage: int, tag: int) -> Memory:
        array = self._empty(shape, dtype)
        request = self._groups["pipeline"].Irecv(self._bytes(array), stage, tag % _TAGS)
        self._awaited.append((request, array))
        return array

    def spread(self, own: Memory | None, shape: tuple[int, ...], dtype: Any, stage: int) -> Memory:
        """What one stage has, on all of them."""
        if (group := self._groups["pipeline"]).size == 1:
            return own
        is_source = group.rank == stage
        array = self._reachable(own) if is_source else self._empty(shape, dtype)
        request = group.Ibcast(self._bytes(array), stage)
        self._awaited.append((request, self._counted("pipeline", array) if is_source else array))
        return array

    def any(self, holds: bool) -> Memory:
        flag = np.array(holds, np.uint8)
        request = self._world.all.Iallreduce(self._world.mpi.IN_PLACE, flag, self._world.mpi.MAX)
        self._awaited.append((request, flag))
        return flag

    def any_in_stage(self, holds: bool) -> bool:
        """Whether it holds on some rank of this pipeline stage. This one waits for its answer."""
        flag, mpi = np.array(holds, np.uint8), self._world.mpi
        for axis, group in self._groups.items():
            if axis != "pipeline":
                self._world.wait([group.Iallreduce(mpi.IN_PLACE, flag, mpi.MAX)])
        return bool(flag)

    def finish(self, with_sends: bool = False) -> None:
        if with_sends:
            self._awaited, self._leaving = self._awaited + self._leaving, []
        self._world.wait([request for request, _ in self._awaited])
        self._awaited = []

    def _counted(self, axis: str, array: Memory) -> Memory:
        self.sent[axis] += array.nbytes
        self.messages[axis] += 1
        return array

    def _reachable(self, array: Memory) -> Memory:
        """MPI knows nothing of the stream on which a kernel may still be writing."""
        if self._is_direct and isinstance(array, DeviceArray) and array.link and not array.strides:
            array.link.synchronize()
            return array
        return np.asarray(array, order="C")

    def _bytes(self, array: Memory) -> Any:
        if isinstance(array, DeviceArray):
            return self._world.mpi.buffer.fromaddress(array.address, array.nbytes)
        return array.reshape(-1).view(np.uint8)

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> Memory:
        if not self._is_direct:
            return np.empty(shape, dtype)
        room = 1 << max(prod(shape) * dtype.itemsize - 1, 255).bit_length()
        array: Memory = to_memory(_allocator(self._device)(room))
        return self._reachable(replace(array, shape=shape, dtype=dtype))


@cache
def _allocator(device: str) -> Any:
    return lm.compile(lambda size: lm.zeros(size, dtype=lm.uint8), device=device, search=0)


def _buckets(arrays: Sequence[Memory]) -> Iterator[list[int]]:
    filling, filled = defaultdict[Any, list[int]](list), Counter[Any]()
    for i, x in enumerate(arrays):
        if isinstance(x, DeviceArray):
            yield [i]
            continue
        if filling[x.dtype] and filled[x.dtype] + x.nbytes > BUCKET_BYTES:
            yield filling.pop(x.dtype)
            filled[x.dtype] = 0
        filling[x.dtype].append(i)
        filled[x.dtype] += x.nbytes
    yield from filling.values()
