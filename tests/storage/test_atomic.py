"""Replacing a file atomically leaves its permissions as writing it in place would."""

import stat

import pytest

from lumora.storage import atomic_write


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "weights"
    path.write_text("old")
    path.chmod(mode)
    with atomic_write(path) as new:
        new.write_text("new")
        assert not mode_of(new) & ~mode & 0o077
    assert (path.read_text(), mode_of(path)) == ("new", mode)


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "plain").write_text("")
    with atomic_write(tmp_path / "atomic") as new:
        new.write_text("")
    assert mode_of(tmp_path / "atomic") == mode_of(tmp_path / "plain")
