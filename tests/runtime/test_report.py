"""What a report holds, and how it is shown."""

import dataclasses
import inspect

import numpy as np
import pytest

import lumora as lm
from lumora.compiler.backend import Limits
from lumora.graph import trace
from lumora.runtime.reports import diagram

X = np.random.default_rng(0).standard_normal((32, 32), np.float32)


def layer(x):
    return x @ x


@pytest.fixture(scope="module")
def report():
    return lm.compile(lambda x: layer(layer(x)), search=0.01).report(X)


def test_it_describes_each_kernel(report):
    (kernel,) = report.kernels
    assert kernel.runs == 2
    assert kernel.lines == [f"test_report.py:{inspect.getsourcelines(layer)[1] + 1}"]
    assert kernel.flops == 2 * 32**3
    assert 0 < kernel.error < 1e-6
    assert 0 < kernel.error_as_written < 1e-6
    assert report.scratch_bytes >= X.nbytes
    assert "lumora_tile" in kernel.source


def test_it_prints_as_a_table(report):
    figures = {"seconds": 2e-6, "error": 1e-7, "tried": [2e-6, None], "nearness": 0.5}
    kernel = dataclasses.replace(report.kernels[0], bound="arithmetic", **figures)
    text = str(dataclasses.replace(report, kernels=[kernel]))
    row = " ".join(text.splitlines()[1].split()[:-1])
    assert row == "kernel0 2 2.0 us 100% 65.5 k 8.19 kB arithmetic 50% 2 1.0e-07"
    assert kernel.lines[0] in text
    assert "(32.8 GFLOP/s, 4.1 GB/s)" in text
    assert all(clause in text for clause in kernel.schedule_in_words.split("; "))
    assert all(f"{name}={option}" in str(kernel) for name, option in kernel.schedule.items())


def test_the_roofline_is_never_exceeded(report):
    kernel = dataclasses.replace(report.kernels[0], seconds=2e-6)
    limits = Limits(bytes_per_second=1e15, flops_per_second=kernel.flops * 1e6, threads=1)
    assert kernel.roofline(limits) == pytest.approx(0.5)
    assert kernel.roofline(limits._replace(bytes_per_second=1e6)) == 1


def test_a_kernel_prints_its_choices_and_its_code(report):
    (kernel,) = report.kernels
    assert str(kernel).startswith(f"lines: {kernel.lines[0]}\n")
    assert str(kernel).endswith(f"-- source\n{kernel.source}\n")


def test_the_page_escapes_all_text_and_draws_the_search(report):
    evil = "<script>alert(1)</script>"
    texts = dict.fromkeys(["region", "tiles", "source", "buffers", "schedule_in_words"], evil)
    lists = {"lines": [evil], "find_rules": lambda: [evil], "tried": [3e-6, None, 2e-6]}
    kernel = dataclasses.replace(report.kernels[0], schedule={evil: evil}, **texts, **lists)
    page = dataclasses.replace(report, device=evil, kernels=[kernel], limits=None).html(evil)
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "//" not in page
    assert (page.count('class="trial"'), page.count('class="dropped"')) == (2, 1)


def test_repeats_are_folded():
    def deep(x):
        for _ in range(1000):
            x = layer(x) + x
        return x

    drawing = diagram.of_graph(trace(deep, X))
    assert [row.repeats for row in drawing.rows] == ["", *["1,000 nodes"] * 3]
    assert drawing.arcs == [(0, 1), (0, 3), (1, 2), (2, 3), (3, 1)]


def test_the_interpreter_reports_no_kernels():
    report = lm.compile(layer, device="reference").report(X)
    assert str(report) == "reference: no kernels"
    assert "After: 0 distinct kernels" in report.html()
