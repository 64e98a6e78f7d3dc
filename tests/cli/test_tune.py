import pytest

from lumora import models
from lumora.compiler.search.sandbox import Sandbox
from lumora.storage import cache_folder


@pytest.mark.slow
def test_what_is_tuned_here_needs_no_search_there(lumora, tiny, tmp_path, monkeypatch):
    kernels, file = cache_folder() / "kernels", tmp_path / "records.json"
    kernels.mkdir(parents=True, exist_ok=True)
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernels").symlink_to(kernels)

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "here"))
    here = lumora("tune", tiny, "--context", 8, "--search", 0.2, "--export", file)
    assert here.status == 0
    assert here.out.count("0.1 s of search") == 2
    assert "[exported" in here.err
    assert [line.partition(":")[0] for line in here.out.splitlines()[-2:]] == ["prompt", "decode"]
    measured_here = measured(tiny)

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "there"))
    monkeypatch.delattr(Sandbox, "ask")
    there = lumora("tune", tiny, "--context", 8, "--import", file)
    assert there.status == 0
    assert there.out.count("0.1 s of search") == 2
    # A kernel that both programs have may have been timed only after the first was reported.
    assert measured(tiny) >= measured_here != set()


def measured(folder):
    """The source and time of each kernel that a search has measured."""
    reports = models.load(folder, context=8, search=0).reports().values()
    return {(x.source, x.seconds) for report in reports for x in report.kernels if x.measured}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a MODEL"),
        (["--search", "5", "--export", "out.json"], "give a MODEL"),
        (["model", "--search", "-1"], "--search"),
        (["model", "--export", "missing/out.json"], "there is no folder missing"),
        (["--import", "missing.json"], "cannot import missing.json: No such file"),
        (["--import", __file__], "not valid JSON"),
    ],
)
def test_mistakes_end_in_one_line(lumora, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = lumora("tune", *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
