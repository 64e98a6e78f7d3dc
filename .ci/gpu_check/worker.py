"""A process that runs the tests or benchmarks that the supervisor names.

Its arguments are `SUITE DEVICE RESULTS PIPE`.
"""

import faulthandler
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from warnings import WarningMessage

import pytest

import lumora as lm
from environment import ROOT
from lumora.backends.webgpu.adapter import open_adapter
from lumora.compiler.algebra import egglog_core
from lumora.compiler.backend import open_backend

HARDWARE_ADAPTERS = ("DiscreteGPU", "IntegratedGPU")


def describe_machine(device: str) -> str:
    """Ends the process if the device cannot be used, or every test would be skipped."""
    usable, description = lm.devices()[device]
    if not usable:
        sys.exit(description)
    try:
        import torch

        egglog_core.bindings()
    except ImportError as error:
        sys.exit(f"{error}: see `make gpu-wheels` in docs/gpu-check.md")
    return f"{description}; Python {platform.python_version()}, PyTorch {torch.__version__}"


def require_hardware_adapter() -> None:
    """Without a driver for the GPU, wgpu quietly takes a software adapter such as lavapipe."""
    adapter = open_adapter()
    if (kind := adapter.device.adapter_info["adapter_type"]) not in HARDWARE_ADAPTERS:
        sys.exit(f"{adapter.description} is of type {kind}, not a GPU: install its Vulkan driver")


def requests(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def has_faulted(device: str) -> bool:
    """After a fault such as a stray access, CUDA refuses every later call of the process."""
    try:
        open_backend(device, None).device.synchronize()
    except Exception:  # A WebGPU device that is lost raises errors of wgpu's own.
        return True
    return False


def failure(report: Any) -> dict[str, Any]:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = report.longreprtext.strip().splitlines()[-1:] if crash is None else [crash.message]
    reason = " ".join("".join(lines).split())[:200]
    log = "\n".join([report.longreprtext, report.capstdout, report.capstderr])
    return {"outcome": "failed", "reason": reason, "log": log}


def priority(item: pytest.Item) -> tuple[bool, bool]:
    """First what only NVIDIA's hardware can show, and then the central conformance tests."""
    return "device" in item.fixturenames, {"conformance", "backends"}.isdisjoint(item.path.parts)


class TestRunner:
    """A pytest plug-in that runs the tests that it is asked for, in place of all in turn."""

    def __init__(self, pipe: Connection, device: str, machine: str) -> None:
        self.pipe, self.device, self.machine = pipe, device, machine
        self.broken: dict[str, Any] = {}  # The modules that could not be imported.
        self.result: dict[str, Any] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.broken[report.nodeid] = failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.result["outcome"] == "failed":
            return
        if report.failed:
            self.result = failure(report)
        elif report.skipped:
            reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            reason = reason.removeprefix("Skipped: ")
            self.result = {"outcome": "skipped", "reason": reason}

    def pytest_warning_recorded(self, warning_message: WarningMessage) -> None:
        """A warning often names the cause of a failure. It arrives after the test's reports."""
        if "log" in self.result:
            self.result["log"] += f"Warning: {warning_message.message}\n"

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in sorted(session.items, key=priority)}
        self.pipe.send({"machine": self.machine, "jobs": list(items), "broken": self.broken})
        for name in requests(self.pipe):
            self.result = {"outcome": "passed"}
            # The next test is not known yet. Naming the session keeps only its fixtures alive.
            items[name].ihook.pytest_runtest_protocol(item=items[name], nextitem=session)
            if is_spent := has_faulted(self.device):
                fault = {"outcome": "failed", "reason": "it left the GPU in a faulty state"}
                self.result = self.result if self.result["outcome"] == "failed" else fault
            self.pipe.send(self.result | {"is_spent": is_spent})
        return True


def run_tests(pipe: Connection, device: str, *selection: str) -> None:
    options = ["-q", *selection, "--tb=short", "-p", "no:cacheprovider"]
    sys.exit(pytest.main(options, plugins=[TestRunner(pipe, device, describe_machine(device))]))


def main(suite: str, device: str, results: str, descriptor: str) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.chdir(ROOT)
    pipe = Connection(int(descriptor))
    if suite == "tests":
        run_tests(pipe, device, "-m", "gpu", f"--gpu={device}")
    elif suite == "webgpu":
        if device == "cuda":  # Not a rehearsal.
            require_hardware_adapter()
        run_tests(pipe, "webgpu", "-m", "conformance", "-k", "webgpu")
    else:
        machine = describe_machine(device)  # It explains a missing PyTorch, which this imports.
        from benchmark_worker import serve

        options = ["--device", device, "--timings", os.path.join(results, "timings.jsonl")]
        serve(pipe, requests(pipe), machine, *options)


if __name__ == "__main__":
    main(*sys.argv[1:])
