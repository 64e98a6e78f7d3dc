"""Models by their Hub name, against a stand-in for the Hub's download call."""

import shutil

import huggingface_hub
import pytest
from support.hub import COMMIT, NAME, serving
from support.tiny_llama import edit_json, reference_greedy, save_llama

from lumora import LumoraError
from lumora.models import load
from lumora.models.source import Source


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The model's folder on the Hub, and the files of each request made for it."""
    remote, requests = save_llama(tmp_path / "remote", shard_size="40KB"), []
    for stray in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (remote / stray).write_text("not needed")
    cached = tmp_path / "hub" / "models--someone--tiny"
    snapshot = cached / "snapshots" / COMMIT

    def download(name, *, allow_patterns, revision):
        assert name == NAME and revision in (None, COMMIT)
        snapshot.mkdir(parents=True, exist_ok=True)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / "main").write_text(COMMIT)
        files = [file for file in allow_patterns if (remote / file).exists()]
        requests.append([shutil.copy(remote / file, snapshot / file) for file in files])
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, requests


def test_only_needed_files_are_fetched_and_only_once(hub):
    remote, requests = hub
    load(NAME, device="reference")
    fetched = {path.name for request in requests for path in request}
    assert fetched == {path.name for path in [*remote.glob("*.json"), *remote.glob("model-*")]}
    requests.clear()
    tokens = load(NAME, device="reference").generate([1, 2], max_tokens=3)
    assert list(tokens) == reference_greedy(remote, [1, 2], 3)
    assert requests == []


def test_an_interrupted_download_is_completed(hub):
    _, requests = hub
    load(NAME, device="reference")
    shard = requests[-1][0]
    shard.unlink()
    load(NAME, device="reference")
    assert requests[-1] == [shard]


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    remote, requests = hub
    edit_json(remote / "config.json", model_type="mamba")
    with pytest.raises(LumoraError, match="architecture mamba"):
        load(NAME)
    assert {path.suffix for request in requests for path in request} == {".json"}


@pytest.mark.parametrize("weights", ["model.safetensors", "diffusion_pytorch_model.safetensors"])
def test_a_warm_start_does_not_ask_for_what_a_repository_lacks(weights, tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    for file in ("config.json", "preprocessor_config.json", weights):
        (remote / file).write_text("{}")

    def start():
        source = Source(NAME)
        source.fetch("preprocessor_config.json", "1_Pooling/config.json")
        assert source.weight_files(weights) == {source.folder / weights: None}
        return {path.name for path in source.folder.iterdir()}

    with serving(remote, tmp_path / "hub", monkeypatch) as requests:
        assert start() == {path.name for path in remote.iterdir()}
        requests.clear()
        start()
        assert requests == []


def test_a_single_file_on_the_hub_comes_before_a_stale_index(tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    for file in ("config.json", "model.safetensors", "old.safetensors"):
        (remote / file).write_text("{}")
    (remote / "model.safetensors.index.json").write_text('{"weight_map": {"x": "old.safetensors"}}')
    with serving(remote, tmp_path / "hub", monkeypatch):
        source = Source(NAME)
        assert source.weight_files() == {source.folder / "model.safetensors": None}
        assert not (source.folder / "old.safetensors").exists()
