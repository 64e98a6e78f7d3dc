"""`bench`, `devices`, `cache` and the help."""

import json
import statistics

import pytest

import lumora as lm
from lumora.compiler.backend import Limits
from lumora.models import load

BRIEF = ("--device", "reference", "--prompt", 20, "--decode", 3, "--depth", 10, "--repeats", 3)


@pytest.fixture
def limits(monkeypatch):
    """The machine is busy, in one way before the tests and in another after them."""
    measured = iter([Limits(1e10, 1e9, 2, {"int8": 8e10}), Limits(1e9, 2e10, 2, {"int8": 1e9})])
    monkeypatch.setattr(lm, "limits", lambda device, threads: next(measured))


def test_bench_sets_median_rates_against_the_limits(lumora, tiny, limits):
    result = json.loads(lumora("bench", tiny, *BRIEF, "--json").out)
    model = load(tiny, device="reference")
    prompt, decode = result["prompt"], result["decode"]
    assert len(prompt["seconds"]) == len(decode["seconds"]) == 3
    assert (prompt["limited_by"], decode["limited_by"]) == ("arithmetic", "memory")
    seconds = statistics.median(prompt["seconds"])
    assert prompt["tokens_per_second"] == pytest.approx(20 / seconds)
    assert prompt["share_of_limit"] == pytest.approx(model.cost(20, 20).flops / seconds / 2e10)
    seconds = statistics.median(decode["seconds"])
    assert decode["tokens_per_second"] == pytest.approx(3 / seconds)
    assert decode["share_of_limit"] == pytest.approx(3 * model.cost(1, 12).bytes / seconds / 1e10)


def test_bench_prints_a_table(lumora, tiny, limits):
    rows = [line.split() for line in lumora("bench", tiny, *BRIEF).out.splitlines()]
    assert [row[:2] for row in rows[2:4]] == [["prompt", "20"], ["decode", "3"]]
    assert rows[4:] == [["limit", "10.0", "20.0"], ["limit,", "int8", "80.0"]]


def test_devices(lumora):
    assert ["cpu", "ready"] in [line.split()[:2] for line in lumora("devices").out.splitlines()]
    assert json.loads(lumora("devices", "--json").out)["reference"]["usable"] is True


def test_cache_shows_and_clears(lumora, tmp_path, monkeypatch):
    def kinds():
        sizes = json.loads(lumora("cache", "--json").out)["bytes"]
        return {kind for kind, size in sizes.items() if size}

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path))
    lm.compile(lambda x: x * 1234.5)(lm.arange(7.0))
    assert lumora("cache").out.splitlines()[0] == str(tmp_path)
    assert kinds() == {"kernels", "plans", "records"}
    assert "Kept the tuning records" in lumora("cache", "clear").out
    assert kinds() == {"records"}
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / ("0" * 32)).write_bytes(bytes(200_000))
    status, out, _ = lumora("cache", "clear", "--records")
    assert (status, kinds()) == (0, set())
    assert f"Kept 0.2 MB in {tmp_path / 'weights'}" in out


@pytest.mark.parametrize("arguments", [(), ("--help",), ("-h",)])
def test_help_lists_the_commands(lumora, arguments):
    status, out, _ = lumora(*arguments)
    assert status == 0
    assert {"generate", "chat", "bench", "devices", "cache"} <= set(out.split())
