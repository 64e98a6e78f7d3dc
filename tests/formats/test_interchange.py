"""Other toolchains read what Lumora exports, and get NumPy's and Transformers' results."""

import jax
import jax.extend
import numpy as np
import onnx
import onnxruntime
import pytest
from support.random_graphs import RandomProgram
from support.tiny_llama import random_ids, reference_logits, relative_error, save_llama

import lumora as lm
from lumora import models
from lumora.cli import main
from lumora.formats.interchange import onnx_file

onnxruntime.disable_telemetry_events()


def by_onnx_runtime(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), arrays, strict=True)})


def by_pjrt(path, *arrays):
    (place,), options = jax.devices("cpu"), jax.extend.backend.get_compile_options(1, 1)
    executable = place.client.compile_and_load(path.read_text(), [place], options)
    with jax.enable_x64(True):
        return [np.asarray(x) for x in executable.execute([*map(jax.device_put, arrays)])]


def check_random_program(seed, path):
    program = RandomProgram(seed)
    # ONNX Runtime takes and gives no bfloat16 through NumPy.
    widened = [x.astype(np.float32) if x.dtype == lm.bfloat16 else x for x in program.inputs]

    def function(inputs):
        results = program([x.astype(y.dtype) for x, y in zip(inputs, program.inputs, strict=True)])
        return [x.astype(lm.float32) if x.dtype == lm.bfloat16 else x for x in results]

    lm.export(lm.compile(function, dynamic=program.dynamic), path, widened)
    for found, expected in zip(by_onnx_runtime(path, *widened), program.expected, strict=True):
        is_widened = expected.dtype == lm.bfloat16
        expected.assert_matches(found.astype(lm.bfloat16) if is_widened else found, f"seed {seed}")


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs_in_onnx_runtime(first, tmp_path):
    for seed in range(first, first + 40):
        check_random_program(seed, tmp_path / "program.onnx")


def test_a_language_model_at_any_length(tmp_path, monkeypatch):
    folder = save_llama(tmp_path / "llama")
    monkeypatch.setattr(onnx_file, "_INLINE_BYTES", 1000)
    for name, kind in ("model.bin", "onnx"), ("model.mlir", "stablehlo"):
        flags = ["--format", kind, "-o", str(tmp_path / name), "--context", "48"]
        assert main(["export", str(folder), *flags]) == 0
    assert (tmp_path / "model.bin.data").stat().st_size > (tmp_path / "model.bin").stat().st_size
    for count in (1, 17, 48):
        ids = np.array(random_ids(count), np.int32)
        expected = reference_logits(folder, ids.tolist())
        assert relative_error(by_onnx_runtime(tmp_path / "model.bin", ids)[0], expected) < 1e-5
        logits, failed = by_pjrt(
            tmp_path / "model.mlir", np.pad(ids, (0, 48 - count)), np.int64(count)
        )
        assert relative_error(logits[:count], expected) < 1e-5 and not failed


def test_the_data_of_a_renamed_model_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_INLINE_BYTES", 1000)
    (tmp_path / "m.onnx.data").write_text("another model's")
    weight = np.ones(1000, np.float32)
    with pytest.raises(lm.LumoraError, match=r"would replace .*m\.onnx\.data"):
        lm.export(lm.compile(lambda x: x * weight), tmp_path / "m.onnx", weight)
    assert (tmp_path / "m.onnx.data").read_text() == "another model's"


def test_a_changing_state_is_refused(tmp_path):
    state = lm.State(np.zeros(2))
    with pytest.raises(lm.LumoraError, match=r"onnx has no lm\.State"):
        lm.export(lm.compile(lambda x: setattr(state, "value", x)), tmp_path / "x.onnx", np.ones(2))
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_smollm2_in_onnx_runtime(tmp_path):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model.onnx"
    assert main(["export", name, "--format", "onnx", "-o", str(path)]) == 0
    model = models.load(name)
    ids = model.tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
    assert (
        relative_error(by_onnx_runtime(path, np.array(ids, np.int32))[0], model.logits(ids)) < 1e-4
    )


def test_tanh_and_abs_need_no_new_opset(tmp_path):
    x = np.float32([-3, -0.1, 0, 2])
    lm.export(lm.compile(lambda x: lm.tanh(x) + abs(x)), path := tmp_path / "a.onnx", x)
    assert onnx.load(path).opset_import[0].version == 18
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(found, np.tanh(x) + abs(x), rtol=1e-5)
