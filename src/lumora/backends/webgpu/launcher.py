"""Runs a plan on a WebGPU adapter. Each kernel run is a dispatch, and WebGPU keeps them in order.

A call is one submission, unless a loop may end early: only the host can decide that, so a
submission also ends wherever the loop's condition is read.
"""

import time
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.tuning import BLOCKS_PER_MULTIPROCESSOR
from lumora.backends.sequential import runs_in_order
from lumora.backends.webgpu import buffers, dialect, tuning
from lumora.backends.webgpu.adapter import BufferRange, WebGpuAdapter
from lumora.backends.webgpu.interface import BAD_INDEX, TRUNCATED_LOOP, KernelInterface
from lumora.compiler.backend import Slots, Span
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.errors import LumoraError
from lumora.graph.node import AnyArray

_MAX_WORKGROUPS = 65535  # WebGPU's limit along one axis of a dispatch.
_PARAMETER_BYTES = 16384  # The size of the uniform binding that holds a dispatch's parameters.


class _ComputePipeline(NamedTuple):
    interface: KernelInterface
    pipeline: Any
    operand_layout: Any


class _Bindings(NamedTuple):
    """A run's operands."""

    group: Any
    offsets: list[int]  # Where each starts in its binding.
    copies: list[tuple[Any, ...]]  # The arguments of each `copy_buffer_to_buffer` to do first.


class _Dispatch(NamedTuple):
    kernel: int
    bindings: _Bindings
    tiles: int
    parameters: list[int]  # Padded to the alignment of a binding.


def _layout(device: Any, kinds: Sequence[dict[str, Any]]) -> Any:
    entries = [{"binding": i, "visibility": "COMPUTE", "buffer": x} for i, x in enumerate(kinds)]
    return device.create_bind_group_layout(entries=entries)


@cache
def _common_layout(adapter: WebGpuAdapter) -> Any:
    """Bind group 0 of every kernel: its parameters, the error word and scratch memory."""
    parameters = {"type": "uniform", "has_dynamic_offset": True}
    return _layout(adapter.device, [parameters, {"type": "storage"}, {"type": "storage"}])


@lru_cache(maxsize=tuning.CACHED_PIPELINES)
def _compile(adapter: WebGpuAdapter, source: str) -> _ComputePipeline:
    device, interface = adapter.device, KernelInterface.from_source(source)
    kinds = [{"type": "read-only-storage"}]  # The bundle.
    for x in interface.operands:
        kinds += [{"type": "read-only-storage" if x.is_weight else "storage"}] * x.bindings
    operands = _layout(device, kinds)
    layout = device.create_pipeline_layout(bind_group_layouts=[_common_layout(adapter), operands])
    pipeline = adapter.pipeline(source + dialect.prelude("f64" in source), layout)
    return _ComputePipeline(interface, pipeline, operands)


class WebGpuLauncher:
    """A loaded plan. `memory` has an array for each slot, or None where each call brings one."""

    def __init__(
        self,
        adapter: WebGpuAdapter,
        plan: Plan,
        sources: Sequence[str],
        scratch_bytes: int,
        memory: Slots,
    ) -> None:
        self._adapter, self._plan, self._memory = adapter, plan, memory
        self._kernels = [_compile(adapter, source) for source in sources]
        fitting = adapter.dialect.binding_bytes // max(scratch_bytes, 1)
        resident = BLOCKS_PER_MULTIPROCESSOR * adapter.gpu.multiprocessors
        self._scratch_groups = max(min(resident, fitting), 1)
        self._scratch = adapter.buffer(self._scratch_groups * scratch_bytes)
        self._status, self._empty_bundle = adapter.buffer(4), adapter.buffer(4)
        self._host_status = adapter.device.create_buffer(size=4, usage="MAP_READ | COPY_DST")
        self._fixed_bindings: dict[int, _Bindings] = {}  # Of runs that use no argument or result.
        self._parameters = self._common_group = None

    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        adapter, given = self._adapter, map(self._adapter.hold, arrays)
        slots = [next(given) if x is None else x for x in self._memory]
        pending, call_bindings = list[_Dispatch](), dict[int, _Bindings]()

        def submit_pending() -> None:
            if spans is not None:
                spans.extend(map(self._timed, pending))
            self._submit(pending if spans is None else [])
            pending.clear()

        def goes_on(slot: int, offset: int, iteration: int) -> bool:
            # Reading waits for the GPU, so it is done only when the count of iterations doubles.
            if iteration.bit_count() != 1:
                return True
            submit_pending()
            condition = adapter.read(*adapter.locate(slots[slot].address + offset), 4)
            return bool(bytes(condition)[0]) and self._succeeded()

        with adapter.lock:
            adapter.device.queue.write_buffer(self._status, 0, bytes(4))
            for run, run_sizes in runs_in_order(self._plan, sizes, goes_on):
                if tiles := self._kernels[run.kernel].interface.tile_count(run_sizes):
                    is_fixed = all(self._memory[slot] is not None for slot, _ in run.operands)
                    known = self._fixed_bindings if is_fixed else call_bindings
                    if id(run) not in known:
                        known[id(run)] = self._bind(run, slots)
                    words = [0, tiles, *run_sizes, *known[id(run)].offsets]
                    words += [0] * (-len(words) % (buffers.BINDING_ALIGNMENT // 4))
                    pending.append(_Dispatch(run.kernel, known[id(run)], tiles, words))
            submit_pending()
            return self._succeeded()

    def _timed(self, dispatch: _Dispatch) -> Span:
        start = time.perf_counter_ns()
        seconds = self._adapter.seconds(lambda: self._submit([dispatch]))
        return Span(0, dispatch.kernel, start, start + int(1e9 * seconds), is_waiting=False)

    def _bind(self, run: KernelRun, slots: Slots) -> _Bindings:
        adapter, kernel = self._adapter, self._kernels[run.kernel]
        ranges, offsets, copies = list[BufferRange](), [], []
        bundled, bundle_bytes = [], 0
        for operand in kernel.interface.operands:
            slot, offset = run.operands[operand.position]
            buffer, start = adapter.locate(slots[slot].address + offset)
            end = min(start + operand.nbytes + -operand.nbytes % VECTOR_BYTES, buffer.size)
            if not operand.bindings:
                offsets.append(bundle_bytes)
                if end > start:
                    bundled.append((buffer, start, bundle_bytes, end - start))
                    bundle_bytes += end - start
                continue
            offsets.append(start % buffers.BINDING_ALIGNMENT)
            whole = BufferRange(buffer, start - offsets[-1], end - start + offsets[-1])
            # WebGPU forbids writable bindings that overlap, as those of an update in place would.
            # What a kernel writes comes first, so it is the input that is copied.
            if not operand.is_weight and any(map(whole.overlaps, ranges)):
                copy = adapter.buffer(whole.size)
                copies.append((buffer, whole.offset, copy, 0, whole.size))
                whole = BufferRange(copy, 0, whole.size)
            ranges += (self._binding(whole, k) for k in range(operand.bindings))
        bundle = adapter.buffer(bundle_bytes) if bundle_bytes else self._empty_bundle
        copies += [(source, start, bundle, to, size) for source, start, to, size in bundled]
        ranges.insert(0, BufferRange(bundle, 0, bundle.size))
        return _Bindings(adapter.bind_group(kernel.operand_layout, ranges), offsets, copies)

    def _binding(self, whole: BufferRange, number: int) -> BufferRange:
        """One of the bindings that an operand is split into. None of them may be empty."""
        limit = self._adapter.dialect.binding_bytes
        if (size := min(whole.size - number * limit, limit)) <= 0:
            return BufferRange(self._adapter.buffer(VECTOR_BYTES), 0, VECTOR_BYTES)
        return BufferRange(whole.buffer, whole.offset + number * limit, size)

    def _upload_parameters(self, words: list[int]) -> None:
        adapter, needed = self._adapter, 4 * len(words) + _PARAMETER_BYTES
        if self._parameters is None or self._parameters.size < needed:
            self._parameters = adapter.buffer(needed, "UNIFORM")
            ranges = [BufferRange(self._parameters, 0, _PARAMETER_BYTES)]
            ranges += [BufferRange(x, 0, x.size) for x in (self._status, self._scratch)]
            self._common_group = adapter.bind_group(_common_layout(adapter), ranges)
        adapter.device.queue.write_buffer(self._parameters, 0, np.array(words or [0], np.uint32))

    def _submit(self, dispatches: Sequence[_Dispatch]) -> None:
        self._upload_parameters([word for x in dispatches for word in x.parameters])
        encoder, parameter_offset = self._adapter.device.create_command_encoder(), 0
        work = encoder.begin_compute_pass()
        for number, bindings, tiles, parameters in dispatches:
            if bindings.copies:
                work.end()
                for copy in bindings.copies:
                    encoder.copy_buffer_to_buffer(*copy)
                work = encoder.begin_compute_pass()
            interface, pipeline, _ = self._kernels[number]
            work.set_pipeline(pipeline)
            work.set_bind_group(0, self._common_group, [parameter_offset])
            work.set_bind_group(1, bindings.group)
            count = min(tiles, self._scratch_groups) if interface.uses_scratch else tiles
            work.dispatch_workgroups(min(count, _MAX_WORKGROUPS), -(-count // _MAX_WORKGROUPS))
            parameter_offset += 4 * len(parameters)
        work.end()
        encoder.copy_buffer_to_buffer(self._status, 0, self._host_status, 0, 4)
        self._adapter.device.queue.submit([encoder.finish()])

    def _succeeded(self) -> bool:
        """False after an index out of range. Waits for the GPU only if a kernel can fail."""
        if not any(kernel.interface.may_fail for kernel in self._kernels):
            return True
        self._host_status.map_sync("READ")
        status, name = bytes(self._host_status.read_mapped())[0], self._adapter.description
        self._host_status.unmap()
        if status & TRUNCATED_LOOP:
            remedy = "use a later Mesa, or a GPU"
            raise LumoraError(f"{name} ends loops after 65,535 iterations: {remedy}")
        if status & ~BAD_INDEX:
            remedy = "set LUMORA_WEBGPU_WITHOUT=subgroup"
            raise LumoraError(f"{name} changes the size of its subgroups: {remedy}")
        return not status
