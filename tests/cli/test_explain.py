import re

import pytest


def test_it_shows_both_programs(lumora, tiny):
    status, out, _ = lumora("explain", tiny)
    assert status == 0
    assert re.findall("^== (.*)", out, re.MULTILINE) == ["prompt", "decode"]
    for word in ("roofline", "as written", "llama.py:", "repair", "schedule"):
        assert word in out
    assert "lumora_tile" not in out


@pytest.mark.parametrize(
    ("name", "shown"),
    [("decode/kernel1", ["decode/kernel1"]), ("kernel1", ["prompt/kernel1", "decode/kernel1"])],
)
def test_it_shows_a_kernels_code(lumora, tiny, name, shown):
    out = lumora("explain", tiny, "--kernel", name).out
    assert re.findall("^== (.*)", out, re.MULTILINE) == shown
    for word in ("-- region", "-- tile program", "lumora_tile"):
        assert word in out


def test_it_writes_one_page(lumora, tiny, tmp_path):
    status, out, _ = lumora("explain", tiny, "--html", tmp_path / "page.html")
    assert (status, out) == (0, "")
    (page,) = (path.read_text("utf-8") for path in tmp_path.iterdir())
    assert page.count("<figcaption>Before") == page.count("<figcaption>After") == 2
    assert not re.search(r'<script|<link|src=|href="[^#]|url\(', page)


def test_mistakes_end_in_one_line(lumora, tiny, monkeypatch):
    def complaint(*arguments):
        status, out, err = lumora("explain", tiny, *arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    assert "no kernel 'kernel99'" in complaint("--kernel", "kernel99")
    assert "cannot write to" in complaint("--html", tiny / "config.json" / "page.html")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "Install gcc or clang" in complaint()
