"""GGUF files as users have them: with no extension, in shards, or on the Hub."""

import shutil

import pytest
from support.hub import NAME, serving
from support.tiny_gguf import logits_of, save_gguf
from support.tiny_llama import relative_error

from lumora import LumoraError
from lumora.models import load
from lumora.models.gguf.files import locate

IDS = [5, 9, 2]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A repository's folder, and the logits of the model in its two shards."""
    folder = tmp_path_factory.mktemp("published")
    (folder / "split").mkdir()
    model = save_gguf(folder / "split" / "tiny-Q8_0.gguf", types=["Q8_0"], split_max_tensors=12)
    save_gguf(folder / "tiny.f16.gguf")
    for name in ("tiny-BF16", "mmproj-tiny-f16", "tiny-Q4_K_M", "other-Q4_K_M"):
        (folder / f"{name}.gguf").touch()
    return folder, logits_of(model, IDS)


@pytest.fixture
def requests(published, tmp_path, monkeypatch):
    with serving(published[0], tmp_path / "hub", monkeypatch) as requests:
        yield requests


def error_of(name, expected):
    return relative_error(load(name, device="reference", kv_cache="float32").logits(IDS), expected)


def test_a_file_is_known_by_its_magic(published, tmp_path):
    blob = shutil.copy(published[0] / "tiny.f16.gguf", tmp_path / "sha256-0123")
    assert load(blob, device="reference").vocab_size == 96
    blob.write_text("{}")
    with pytest.raises(LumoraError, match=r"is a file, but not a GGUF or \.lumora file"):
        load(blob)


def test_any_shard_stands_for_all(published, tmp_path, fine_rounding):
    first, second = sorted(shutil.copytree(published[0] / "split", tmp_path / "m").iterdir())
    assert error_of(second, published[1]) < 2e-4
    second.unlink()
    with pytest.raises(LumoraError, match=r"00002-of-00002\.gguf cannot be read"):
        load(first)
    with pytest.raises(LumoraError, match="one of 2 shards"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_a_tag_fetches_its_shards_and_then_needs_no_network(published, requests, fine_rounding):
    assert error_of(f"{NAME}:q8_0", published[1]) < 2e-4
    fetched = {path.rpartition("/")[2] for path in requests if "/resolve/" in path}
    assert fetched == {f"tiny-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)}
    requests.clear()
    assert error_of(f"hf.co/{NAME}:Q8_0", published[1]) < 2e-4
    assert requests == []
    locate(f"{NAME}:Q8_0")[1].unlink()
    assert all(path.exists() for path in locate(f"{NAME}:Q8_0"))


def test_a_tag_is_a_whole_word_or_a_file_name(requests):
    assert [path.name for path in locate(f"{NAME}:F16")] == ["tiny.f16.gguf"]
    assert [path.name for path in locate(f"{NAME}:tiny-Q4_K_M.gguf")] == ["tiny-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{NAME}:Q6_K", "no files for Q6_K.*tiny-BF16.gguf"),
        *((f"{NAME}:{x}", f"no files for {x}") for x in ("Q2_K", "Q3_K_M", "Q4_1")),
        (f"{NAME}:Q4_K_M", "2 files for Q4_K_M.*other-Q4_K_M.gguf, tiny-Q4_K_M.gguf"),
        (f"{NAME}:IQ2_XXS", "IQ2_XXS is not implemented"),
        (NAME, f"holds GGUF files: name one, as in {NAME}:Q4_K_M"),
        ("someone/else:Q4_K_M", "someone/else is neither a folder nor a model"),
        ("absent.gguf", "there is no file 'absent.gguf'"),
    ],
)
def test_a_name_that_is_not_one_file_downloads_nothing(name, message, requests):
    with pytest.raises(LumoraError, match=message):
        load(name)
    assert not [path for path in requests if "/resolve/" in path]


def test_a_folder_of_files_points_to_one(published):
    with pytest.raises(LumoraError, match="holds GGUF files: give the path of one"):
        load(published[0])
