import pytest

from lumora.runtime.options import Options
from lumora.serve.settings import ServerSettings


@pytest.mark.parametrize(
    ("option", "variable", "seconds"), [(None, "", 60), (None, "7", 7), (3, "7", 3), (0, "", 0)]
)
def test_idle_time_has_a_default_budget(monkeypatch, option, variable, seconds):
    monkeypatch.setenv("LUMORA_SEARCH", variable)
    assert Options("cpu", ServerSettings(search=option).idle_search).seconds == seconds
