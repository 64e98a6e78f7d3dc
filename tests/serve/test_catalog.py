"""Which folders the service removes, and which it leaves alone."""

import uuid
from contextlib import closing

import pytest
from support.deployed import store

from lumora.serve import database
from lumora.serve.catalog import MODEL_FILE, PLAIN_CACHE, Catalog


@pytest.fixture
def stored(tmp_path):
    store(tmp_path, m=3)
    with closing(database.connect(tmp_path)) as connection:
        yield connection


def contents(folder):
    return sorted(str(x.relative_to(folder)) for x in folder.rglob("*"))


def test_folders_that_the_service_did_not_make_stay(tmp_path, stored):
    for name in ("notes", uuid.uuid4().hex):
        (folder := tmp_path / "deployments" / name).mkdir()
        for file in ("unsettled", MODEL_FILE):
            (folder / file).touch()
    before = contents(tmp_path / "deployments")
    Catalog(stored, tmp_path)
    assert contents(tmp_path / "deployments") == before


def test_a_lost_database_takes_no_files_with_it(tmp_path):
    store(tmp_path, m=2)
    before = contents(tmp_path / "deployments")
    (tmp_path / "service.db").unlink()
    with closing(database.connect(tmp_path)) as empty:
        assert Catalog(empty, tmp_path).live() == []
    assert contents(tmp_path / "deployments") == before and len(before) == 4


def test_an_interrupted_delete_is_finished_but_spares_other_files(tmp_path, stored):
    catalog = Catalog(stored, tmp_path)
    plain, annotated, moved = versions = catalog.versions("m")
    (plain.folder / PLAIN_CACHE / "kernels").mkdir(parents=True)
    (annotated.folder / "notes.txt").write_text("mine")
    moved.folder.symlink_to(moved.folder.rename(tmp_path / "elsewhere"))
    catalog.delete(versions)

    Catalog(stored, tmp_path)  # This is the next start.
    assert not plain.folder.exists()
    assert contents(annotated.folder) == ["notes.txt"]
    assert contents(tmp_path / "elsewhere") == [MODEL_FILE]
