"""A plan as one submission: each run is a dispatch, and WebGPU keeps them in order.

Only the host can leave a loop early, so a submission also ends where a condition is read.
"""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.order import runs_in_order
from lumora.backends.webgpu.adapter import Adapter
from lumora.backends.webgpu.dialect import prelude
from lumora.backends.webgpu.interface import BAD_INDEX, CUT_LOOP, Interface
from lumora.backends.webgpu.memory import ALIGNMENT
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.errors import LumoraError
from lumora.graph.node import AnyArray

_MOST_GROUPS = 65535  # Along one axis of a dispatch.
_PARAMETER_BYTES = 16384  # The most that a dispatch is shown.
_Range = tuple[Any, int, int]  # A buffer, an offset and a size.


class _Kernel(NamedTuple):
    interface: Interface
    pipeline: Any
    layout: Any


class _Bound(NamedTuple):
    """A run's operands: their group, where each starts in its binding, and any copies to make."""

    group: Any
    starts: list[int]
    copies: list[tuple[Any, ...]]


def _layout(device: Any, kinds: Sequence[dict[str, Any]]) -> Any:
    entries = [{"binding": i, "visibility": "COMPUTE", "buffer": x} for i, x in enumerate(kinds)]
    return device.create_bind_group_layout(entries=entries)


def _group(device: Any, layout: Any, ranges: Sequence[_Range]) -> Any:
    resources = [dict(zip(("buffer", "offset", "size"), x, strict=True)) for x in ranges]
    entries = [{"binding": i, "resource": x} for i, x in enumerate(resources)]
    return device.create_bind_group(layout=layout, entries=entries)


def _overlaps(new: _Range, others: Sequence[_Range]) -> bool:
    buffer, start, size = new
    return any(x is buffer and max(at, start) < min(at + n, start + size) for x, at, n in others)


@lru_cache
def _common_layout(adapter: Adapter) -> Any:
    parameters = {"type": "uniform", "has_dynamic_offset": True}
    return _layout(adapter.device, [parameters, {"type": "storage"}, {"type": "storage"}])


@lru_cache(maxsize=512)
def _kernel(adapter: Adapter, source: str) -> _Kernel:
    device, interface = adapter.device, Interface.of(source)
    is_read = [True, *(x.is_weight for x in interface.operands for _ in range(x.pieces))]
    layout = _layout(device, [{"type": "read-only-" * x + "storage"} for x in is_read])
    whole = device.create_pipeline_layout(bind_group_layouts=[_common_layout(adapter), layout])
    module = device.create_shader_module(code=source + prelude("f64" in source))
    stage = {"module": module, "entry_point": "main"}
    return _Kernel(interface, device.create_compute_pipeline(layout=whole, compute=stage), layout)


class Launcher:
    """A loaded plan. `memory` has an array for each slot, or None where each call brings one."""

    def __init__(
        self,
        adapter: Adapter,
        plan: Plan,
        sources: Sequence[str],
        scratch_bytes: int,
        memory: Slots,
    ) -> None:
        self._adapter, self._plan, self._memory = adapter, plan, memory
        self._kernels = [_kernel(adapter, source) for source in sources]
        most = adapter.dialect.binding_bytes // max(scratch_bytes, 1)
        self._scratch_groups = max(min(2 * adapter.gpu.multiprocessors, most), 1)
        self._scratch = adapter.buffer(self._scratch_groups * scratch_bytes)
        self._status, self._nothing = adapter.buffer(4), adapter.buffer(4)
        self._seen = adapter.device.create_buffer(size=4, usage="MAP_READ | COPY_DST")
        self._bound: dict[int, _Bound] = {}
        self._parameters = self._common = None

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        adapter, device = self._adapter, self._adapter.device
        given = map(adapter.hold, arrays)
        slots = [next(given) if x is None else x for x in self._memory]
        dispatches: list[tuple[int, _Bound, int, int]] = []
        words, passing = list[int](), dict[int, _Bound]()

        def submit() -> None:
            self._send(np.array(words or [0], np.uint32))
            if spans is None:
                self._submit(dispatches)
            else:
                spans.extend(map(self._timed, dispatches))
                self._submit([])
            dispatches.clear()
            words.clear()

        def goes_on(slot: int, offset: int, iteration: int) -> bool:
            # Reading waits for the GPU, so it is done only when the count of iterations doubles.
            if iteration.bit_count() != 1:
                return True
            submit()
            condition = adapter.read(*adapter.locate(slots[slot].address + offset), 4)
            return bool(bytes(condition)[0]) and self._went_well()

        with adapter.lock:
            device.queue.write_buffer(self._status, 0, bytes(4))
            for run, own in runs_in_order(self._plan, sizes, goes_on):
                if tiles := self._kernels[run.kernel].interface.tiles(own):
                    is_fixed = all(self._memory[slot] is not None for slot, _ in run.operands)
                    known = self._bound if is_fixed else passing
                    bound = known[id(run)] = known.get(id(run)) or self._bind(run, slots)
                    dispatches.append((run.kernel, bound, tiles, 4 * len(words)))
                    words += [0, tiles, *own, *bound.starts]
                    words += [0] * (-len(words) % (ALIGNMENT // 4))
            submit()
            return self._went_well()

    def _timed(self, dispatch: tuple[int, _Bound, int, int]) -> Span:
        start = time.perf_counter_ns()
        seconds = self._adapter.seconds(lambda: self._submit([dispatch]))
        return Span(0, dispatch[0], start, start + int(1e9 * seconds), False)

    def _bind(self, run: KernelRun, slots: Slots) -> _Bound:
        adapter, (interface, _, layout) = self._adapter, self._kernels[run.kernel]
        ranges, starts, end = list[_Range](), [], 0
        bundled, copies = [], []
        for number, nbytes, pieces, is_weight in interface.operands:
            slot, offset = run.operands[number]
            buffer, start = adapter.locate(slots[slot].address + offset)
            last = min(start + nbytes + -nbytes % VECTOR_BYTES, buffer.size)
            starts.append(start % ALIGNMENT if pieces else end)
            if not pieces and last > start:
                bundled.append((buffer, start, end, last - start))
                end += last - start
            start -= start % ALIGNMENT
            # WebGPU forbids writable bindings that overlap, as those of an update in place would.
            # What a kernel writes comes first, so it is the operand that is copied.
            if pieces and not is_weight and _overlaps((buffer, start, last - start), ranges):
                copies.append(
                    (buffer, start, copy := adapter.buffer(last - start), 0, last - start)
                )
                buffer, start, last = copy, 0, last - start
            for piece in range(pieces):
                first = start + piece * adapter.dialect.binding_bytes
                size = min(last - first, adapter.dialect.binding_bytes)
                ranges.append((buffer, first, size) if size > 0 else (adapter.buffer(16), 0, 16))
        bundle = adapter.buffer(end) if end else self._nothing
        group = _group(adapter.device, layout, [(bundle, 0, bundle.size), *ranges])
        copies += [(x, at, bundle, to, size) for x, at, to, size in bundled]
        return _Bound(group, starts, copies)

    def _send(self, words: Any) -> None:
        adapter, needed = self._adapter, words.nbytes + _PARAMETER_BYTES
        if self._parameters is None or self._parameters.size < needed:
            self._parameters = adapter.buffer(needed, "UNIFORM")
            ranges = [(x, 0, x.size) for x in (self._status, self._scratch)]
            ranges.insert(0, (self._parameters, 0, _PARAMETER_BYTES))
            self._common = _group(adapter.device, _common_layout(adapter), ranges)
        adapter.device.queue.write_buffer(self._parameters, 0, words)

    def _submit(self, dispatches: Sequence[tuple[int, _Bound, int, int]]) -> None:
        encoder = self._adapter.device.create_command_encoder()
        work = encoder.begin_compute_pass()
        for number, bound, tiles, parameters in dispatches:
            if bound.copies:
                work.end()
                for copy in bound.copies:
                    encoder.copy_buffer_to_buffer(*copy)
                work = encoder.begin_compute_pass()
            interface, pipeline, _ = self._kernels[number]
            work.set_pipeline(pipeline)
            work.set_bind_group(0, self._common, [parameters])
            work.set_bind_group(1, bound.group)
            groups = min(tiles, self._scratch_groups) if interface.uses_scratch else tiles
            work.dispatch_workgroups(min(groups, _MOST_GROUPS), -(-groups // _MOST_GROUPS))
        work.end()
        encoder.copy_buffer_to_buffer(self._status, 0, self._seen, 0, 4)
        self._adapter.device.queue.submit([encoder.finish()])

    def _went_well(self) -> bool:
        if not any(kernel.interface.may_fail for kernel in self._kernels):
            return True
        self._seen.map_sync("READ")
        status, name = bytes(self._seen.read_mapped())[0], self._adapter.description
        self._seen.unmap()
        if status & CUT_LOOP:
            raise LumoraError(f"{name} ends loops after 65,535 turns: use a later Mesa, or a GPU")
        if status & ~BAD_INDEX:
            remedy = "set LUMORA_WEBGPU_WITHOUT=subgroup"
            raise LumoraError(f"{name} changes the size of its subgroups: {remedy}")
        return not status
