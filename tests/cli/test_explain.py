import json
import re

import pytest
from support.tiny_llama import random_ids, reference_greedy

from lumora import models


def test_it_shows_both_programs(lumora, tiny):
    status, out, _ = lumora("explain", tiny)
    assert status == 0
    assert re.findall("^== (.*)", out, re.MULTILINE) == ["prompt", "decode"]
    for word in ("roofline", "bound by", "FLOPs", " tiles of ", "llama.py:", "repair", "schedule"):
        assert word in out
    assert "lumora_tile" not in out


@pytest.mark.parametrize(
    ("name", "shown"),
    [("decode/kernel1", ["decode/kernel1"]), ("kernel1", ["prompt/kernel1", "decode/kernel1"])],
)
def test_it_shows_a_kernels_code(lumora, tiny, name, shown):
    out = lumora("explain", tiny, "--kernel", name).out
    assert re.findall("^== (.*)", out, re.MULTILINE) == shown
    for word in ("bound by", "-- region", "-- tile program", "lumora_tile"):
        assert word in out


def test_it_writes_one_page(lumora, tiny, tmp_path):
    status, out, _ = lumora("explain", tiny, "--html", tmp_path / "page.html")
    assert (status, out) == (0, "")
    (page,) = (path.read_text("utf-8") for path in tmp_path.iterdir())
    assert page.count("<figcaption>Before") == page.count("<figcaption>After") == 2
    assert not re.search(r'<script|<link|src=|href="[^#]|url\(', page)


def test_it_writes_a_trace(lumora, tiny, tmp_path):
    status, out, err = lumora("explain", tiny, "--threads", 3, "--trace", tmp_path / "trace.json")
    assert (status, out) == (0, "")
    assert re.search(r"idle for [\d.]+% of prompt and [\d.]+% of decode", err)
    (events,) = (json.loads(path.read_bytes())["traceEvents"] for path in tmp_path.iterdir())
    programs = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    for program, report in models.load(tiny, threads=3).reports().items():
        own = [e for e in events if e["pid"] == programs[program]]
        threads = {e["tid"] for e in own if e["name"] == "thread_name"}
        slices = [e for e in own if e["ph"] == "X" and e["ts"] >= 0 and e["dur"] >= 0]
        assert len(threads) == 3
        assert {e["tid"] for e in slices} == threads
        names = {e["name"].removesuffix(" merge") for e in slices}
        assert names == {"waiting", *(kernel.name for kernel in report.kernels)}


def test_timelines_leave_a_model_right(tiny):
    model, ids = models.load(tiny), random_ids(20)
    list(model.generate(ids, max_tokens=1))
    model.timelines()
    assert [*model.generate(ids, max_tokens=8, ignore_eos=True)] == reference_greedy(tiny, ids, 8)


def test_mistakes_end_in_one_line(lumora, tiny, monkeypatch):
    def complaint(*arguments):
        status, out, err = lumora("explain", tiny, *arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    assert "no kernel 'kernel99'" in complaint("--kernel", "kernel99")
    assert "cannot write to" in complaint("--html", tiny / "config.json" / "page.html")
    assert "no timeline" in complaint("--device", "reference", "--trace", tiny / "trace.json")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "Install gcc or clang" in complaint()


def test_it_shows_the_programs_for_another_cache(lumora, tiny):
    plain, narrow = (lumora("explain", tiny, *x).out for x in ([], ["--kv-cache", "int8"]))
    assert "int8[" in narrow and "int8[" not in plain
