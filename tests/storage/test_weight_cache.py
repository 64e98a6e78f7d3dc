"""Weights from files: the cache never gives one file's values for another's, or altered ones."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save
from support.files import alter, same_size_and_time

import lumora as lm
import lumora.onnx
from lumora.compiler.ir import packing
from lumora.models.checkpoints.weights import Weights
from lumora.serve.cluster.replica import Replica
from lumora.storage import cache_folder, derived_weights, mapping

X = np.arange(1, 2049, dtype=np.float32)


@pytest.fixture(autouse=True)
def packed(tmp_path, monkeypatch):
    """Lists the packed weights of a new cache, which shares the usual one's compiled programs."""
    (tmp_path / "cache").mkdir()
    for kind in ("kernels", "plans"):
        (cache_folder() / kind).mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache" / kind).symlink_to(cache_folder() / kind)
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache").glob("weights/*"))


def times(weight, device="cpu"):
    return lm.compile(lambda x: x * weight, device=device, search=0)


class Exported:
    name = "f.lumora"

    def write(self, path, value):
        lm.export(times(np.full_like(X, value)), path, X)

    def load(self, path, device="cpu"):
        return lm.load(path, device=device, search=0)


class Safetensors:
    name = "model.safetensors"

    def write(self, path, value):
        path.write_bytes(save({"w": np.full_like(X, value)}))

    def load(self, path, device="cpu"):
        return times(Weights("model", {path: None}).view("w", X.shape), device)


class OnnxData:
    name = "weights.bin"

    def write(self, path, value):
        np.full_like(X, value).tofile(path)

    def load(self, path, device="cpu"):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 18]> f (float[2048] x) => (float[2048] y) '
            "{ y = Mul(x, w) }"
        )
        weight = model.graph.initializer.add(
            name="w", data_type=onnx.TensorProto.FLOAT, dims=X.shape
        )
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=path.name)
        path.with_suffix(".onnx").write_bytes(model.SerializeToString())
        loaded = lumora.onnx.load(path.with_suffix(".onnx"), device=device, search=0)
        return lambda x: loaded(x=x)["y"]


class Npy:
    name = "w.npy"

    def write(self, path, value):
        np.save(path, np.full_like(X, value))

    def load(self, path, device="cpu"):
        return times(np.load(path, mmap_mode="r"), device)


OPENED_BY_LUMORA = [Exported(), Safetensors(), OnnxData()]
FORMATS = [*OPENED_BY_LUMORA, Npy()]


def name_of(form):
    return form.name


def written(form, folder, value):
    folder.mkdir(exist_ok=True)
    form.write(folder / form.name, value)
    return folder / form.name


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
@pytest.mark.parametrize("place", ["cpu", "cuda-emulator"])
def test_a_file_that_is_replaced_before_the_first_call(form, tmp_path, place):
    path = written(form, tmp_path, 1)
    first = form.load(path, place)
    with same_size_and_time(path):
        written(form, tmp_path / "new", 2).replace(path)
    assert_array_equal(first(X), X)
    assert_array_equal(form.load(path, place)(X), 2 * X)


@pytest.mark.parametrize("form", FORMATS, ids=name_of)
def test_a_file_that_is_rewritten_in_place_with_the_same_size_and_time(form, tmp_path, device):
    path = written(form, tmp_path, 1)
    first = form.load(path, device)
    assert_array_equal(first(X), X)
    with same_size_and_time(path):
        shutil.copyfile(written(form, tmp_path / "new", 2), path)
    assert_array_equal(form.load(path, device)(X), 2 * X)
    assert_array_equal(first(X), X)


@pytest.mark.parametrize("form", OPENED_BY_LUMORA, ids=name_of)
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_file_that_is_overwritten_between_loading_and_compiling(form, tmp_path, is_cut_short):
    path = written(form, tmp_path, 1)
    os.utime(path, (1e9, 1e9))
    first = form.load(path)
    path.write_bytes(b"" if is_cut_short else written(form, tmp_path / "new", 2).read_bytes())
    with pytest.raises(lm.LumoraError, match="was modified after it was loaded"):
        first(X)


@pytest.fixture(params=["disk", "tmpfs"])
def any_folder(request, tmp_path):
    in_memory = request.param == "tmpfs" and os.access("/dev/shm", os.W_OK)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else tmp_path) as folder:
        yield Path(folder)


@pytest.mark.parametrize("form", [Safetensors(), Npy()], ids=name_of)
def test_writes_through_another_mapping_of_the_file(form, any_folder):
    """A write to a page that is already dirty does not update the file's times."""
    path = written(form, any_folder, 1)
    writable = np.memmap(path, np.float32, "r+", offset=path.stat().st_size - X.nbytes)
    for value in (2, 3):
        writable[:] = value
        assert_array_equal(form.load(path)(X), value * X)


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_a_writable_mapping_is_not_cached(mode, tmp_path, packed):
    weight = np.load(written(Npy(), tmp_path, 1), mmap_mode=mode)
    for value in (2, 3):
        weight[:] = value
        assert_array_equal(times(weight)(X), value * X)
    assert packed() == []


@pytest.mark.parametrize("form", [Safetensors(), Npy()], ids=name_of)
def test_a_file_that_changes_while_it_is_packed_leaves_no_entry(
    form, tmp_path, packed, monkeypatch
):
    path, pack = written(form, tmp_path, 1), packing.pack
    monkeypatch.setattr(packing, "pack", lambda *args: (form.write(path, 2), pack(*args)))
    with pytest.raises(lm.LumoraError, match="was modified"):
        form.load(path)(X)
    assert packed() == []


def test_altered_packed_weights_are_rebuilt(tmp_path, packed):
    form = Exported()
    path = written(form, tmp_path, 3)
    still_loaded = form.load(path)
    still_loaded(X)
    [entry] = packed()
    alter(entry)
    assert_array_equal(form.load(path)(X), 3 * X)


def test_a_cached_file_altered_through_a_mapping_is_rebuilt(any_folder, monkeypatch):
    def cached():
        return derived_weights("quantized", "key", [], lambda file: file.write(b"abc"))

    monkeypatch.setenv("LUMORA_CACHE", str(any_folder))
    cached()
    (entry,) = any_folder.glob("quantized/*")
    np.memmap(entry, np.uint8, "r+")[1] ^= 1
    assert cached().tobytes() == b"abc"


def test_a_replica_fetches_its_file_again_only_if_it_is_altered():
    fetches = []

    async def pieces():
        fetches.append(1)
        return [asyncio.sleep(0, piece) for piece in (b"ab", b"c")]

    depot = SimpleNamespace(pieces=SimpleNamespace(remote=pieces))
    replica = SimpleNamespace(_identity="key", _coordinator=depot)
    first, second = (Path(asyncio.run(Replica._fetch_model(replica))) for _ in range(2))
    assert (first, len(fetches)) == (second, 1)
    alter(first)
    assert Path(asyncio.run(Replica._fetch_model(replica))).read_bytes() == b"abc"


def test_a_warm_start_reads_no_weights_and_new_times_pack_none(tmp_path, packed, monkeypatch):
    form = Exported()
    path = written(form, tmp_path, 3)
    form.load(path)(X)
    monkeypatch.delattr(packing, "pack")
    with monkeypatch.context() as patch:
        patch.setattr(mapping, "_has_reliable_times", lambda *_: True)  # Wherever the test runs.
        form.load(path)(X)
        patch.delattr(mapping.hashlib, "sha256")
        assert_array_equal(form.load(path)(X), 3 * X)
    loaded = form.load(path)
    for file in (path, *packed()):
        os.utime(file, (1e9, 1e9))
    assert_array_equal(loaded(X), 3 * X)


def test_every_piece_counts_towards_a_checksum(monkeypatch):
    monkeypatch.setattr(mapping, "_PIECE_BYTES", 4)
    rows = np.eye(11, 10, dtype=np.uint8)
    assert len({mapping.checksum(row) for row in rows}) == 11
