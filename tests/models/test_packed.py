"""Library models through a `.lumora` file, with their sources gone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny_families, tiny_smolvlm
from support.adapters import peft_logits, peft_model
from support.tiny_decoders import save_family
from support.tiny_gguf import WIDE, save_gguf
from support.tiny_llama import random_ids, reference_logits, relative_error, save_llama

import lumora as lm
from lumora import LumoraError, models
from lumora.cli import main
from lumora.formats.archive import Archive, container

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = [x % 96 for x in random_ids(9)]
CHAT = [{"role": "user", "content": "Hi"}]


def exported(source, **options):
    """The model, its file, and the model from that file alone."""
    model, path = models.load(source, device="reference", **options), source.parent / "a m.lumora"
    lm.export(model, path)
    shutil.rmtree(source) if source.is_dir() else source.unlink()
    return model, path, lm.load(path, device="reference")


def graph_of(path):
    return Archive(path).function(device="reference")


def check_language_model(source, **options):
    model, path, again = exported(source, **options)
    logits = model.logits(IDS)
    np.testing.assert_array_equal(again.logits(IDS), logits)
    assert relative_error(graph_of(path).run({"ids": IDS})["logits"], logits) < 1e-6
    assert (again.bytes_per_weight, again.eos_ids) == (model.bytes_per_weight, model.eos_ids)
    # Beside the named weights, which it shares, the graph has only its tables of angles.
    named = {x.ctypes.data for x in Archive(path).weights.values()}
    tensors = container.read(path)
    assert len([name for name in tensors if name.startswith("weights/")]) <= len(named) + 4
    return path, again


def altered(path, file="config.json", manifest=(), files=(), **changes):
    """A copy with a good checksum."""
    tensors = container.read(path)
    del tensors["checksum"]
    texts = {f"files/{name}": text for name, text in dict(files).items()}
    for name, new in (("manifest", dict(manifest)), (f"files/{file}", changes)):
        texts.setdefault(name, json.dumps(json.loads(tensors[name].tobytes()) | new).encode())
    copy = path.with_name("altered.lumora")
    container.write(copy, tensors | {k: np.frombuffer(x, np.uint8) for k, x in texts.items()})
    return copy


@pytest.fixture(scope="module")
def llama(tiny, tmp_path_factory):
    return exported(shutil.copytree(tiny, tmp_path_factory.mktemp("file") / "model"))


def test_a_file_of_the_first_release_opens():
    expected = json.loads((FIXTURES / "language-v1.json").read_text())
    model = models.load(FIXTURES / "language-v1.lumora", device="reference")
    ids = model.tokenizer.encode_chat(CHAT)
    assert ids == expected["ids"]
    assert (model.context, model.eos_ids) == (32, {257})
    # Transformers does not round the inputs of quantised products to 8 bits.
    for logits in (model.logits(ids), graph_of(FIXTURES / "language-v1.lumora")(ids)):
        assert relative_error(np.asarray(logits)[-1], np.array(expected["last_logits"])) < 0.03


def test_a_language_model_keeps_its_results_and_its_tokenizer(tiny, llama):
    model, path, again = llama
    for logits in (again.logits(IDS), graph_of(path).run({"ids": IDS})["logits"]):
        assert relative_error(logits, reference_logits(tiny, IDS)) < 1e-5
    assert again.tokenizer.encode_chat(CHAT) == model.tokenizer.encode_chat(CHAT)
    assert again.eos_ids == model.eos_ids


@pytest.mark.parametrize(
    ("kind", "quantize"),
    [
        ("mixtral", None),
        ("qwen3_moe", "q4"),
        ("gpt2", "q8"),
        pytest.param("gemma3_text", None, marks=pytest.mark.slow),
    ],
)
def test_families(tmp_path, kind, quantize):
    check_language_model(save_family(tmp_path / "model", kind), quantize=quantize)


@pytest.mark.parametrize(
    "case", ["qwen3moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("llama3", "gpt2"))]
)
def test_gguf_files(tmp_path, case):
    save_gguf(tmp_path / "m.gguf", case, ("Q5_0", "Q8_0", "Q4_0", "Q5_1", "F16"))
    path, _ = check_language_model(tmp_path / "m.gguf")
    with pytest.raises(LumoraError, match="quantised already"):
        models.load(path, quantize="q8")


@pytest.mark.slow
def test_the_narrowest_gguf_types(tmp_path):
    save_gguf(tmp_path / "m.gguf", "qwen3moe", ("Q2_K", "Q3_K", "Q4_1"), sizes=WIDE)
    check_language_model(tmp_path / "m.gguf")


def test_options_become_defaults(tmp_path):
    folder = save_llama(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    options = dict(device="reference", context=20, kv_cache="float32", activations="float32")
    plain = models.load(folder, **options).logits(IDS)
    path, again = check_language_model(
        folder, context=12, kv_cache="float16", activations="bfloat16"
    )
    changed = models.load(path, **options)
    assert (again.context, changed.context) == (12, 20)
    np.testing.assert_array_equal(changed.logits(IDS), plain)


def test_a_context_of_one_token(folder):
    assert exported(folder, context=1)[2].context == 1


def test_a_plain_file_can_be_quantised_and_exported_again(tiny, llama, tmp_path):
    lm.export(models.load(llama[1], device="reference", quantize="q8"), tmp_path / "no suffix")
    again = models.load(tmp_path / "no suffix", device="reference")
    expected = models.load(tiny, device="reference", quantize="q8")
    np.testing.assert_array_equal(again.logits(IDS), expected.logits(IDS))


def test_an_adapter_comes_along(tiny, folder, tmp_path):
    adapter = tmp_path / "adapter"
    peft = peft_model(folder, r=4, lora_alpha=16, target_modules=["v_proj", "up_proj"])
    peft.save_pretrained(adapter)
    path, again = check_language_model(folder, adapter=adapter)
    assert relative_error(again.logits(IDS), peft_logits(tiny, adapter, IDS)) < 1e-5
    with pytest.raises(LumoraError, match="has an adapter already"):
        models.load(path, adapter=adapter)


def test_images_in_a_prompt(tmp_path):
    (tmp_path / "model").mkdir()
    folder, images = tiny_smolvlm.save_smolvlm(tmp_path / "model"), [tiny_smolvlm.picture(30, 19)]
    question = tiny_smolvlm.question(images)
    expected, _ = tiny_smolvlm.reference_answer(folder, question, images)
    _, again = check_language_model(folder)
    logits = again.logits(again.tokenizer.encode_chat(question), images=images)
    assert relative_error(logits, expected) < 1e-5


def test_an_encoder(tmp_path):
    model, path, again = exported(tiny_families.save_bert(tmp_path / "model"))
    texts, graph = ["a cat", "the cat sat on the mat and then " * 4], graph_of(path)
    np.testing.assert_array_equal(*(x.embed(texts, truncate=True) for x in (again, model)))
    inputs = {"ids": [[2, 7, 3], [2, 3, 0]], "lengths": [3, 2]}
    np.testing.assert_array_equal(graph.run(inputs)["embeddings"], model.embed_ids(**inputs))
    assert graph.batch == "batch"
    lm.export(models.load_encoder(path, device="reference", max_length=5), path)
    assert models.load(path, device="reference").max_length == 5
    twice = altered(path, "1_Pooling/config.json", pooling_mode_cls_token=True)
    with pytest.raises(LumoraError, match=r"embeddings is \('batch', 16\), not \('batch', 32\)"):
        lm.load(twice)
    with pytest.raises(LumoraError, match=r"nothing reads encoder\.layer\.1"):
        lm.load(altered(path, num_hidden_layers=1), device="reference")


def test_a_classifier(tmp_path, capsys):
    model, path, again = exported(tiny_families.save_resnet(tmp_path / "model"))
    image, graph = tiny_families.picture(), graph_of(path)
    assert again.classify(image) == model.classify(image)
    pixels = np.concatenate([model.pixels(x) for x in (image, tiny_families.picture(20, 30))])
    np.testing.assert_array_equal(graph.run({"pixels": pixels})["logits"], model.logits(pixels))
    assert (graph.batch, [*graph.outputs]) == ("batch", ["logits", "probabilities"])
    image.save(tmp_path / "a.png")
    assert main(["classify", str(path), str(tmp_path / "a.png"), "--device=reference"]) == 0
    assert model.classify(image)[0].label in capsys.readouterr().out.splitlines()[0]


def test_a_diffusion_model(tmp_path):
    tiny_families.save_diffusion(tmp_path / "model")
    model, _, again = exported(tmp_path / "model")
    np.testing.assert_array_equal(again.sample(steps=2, seed=0), model.sample(steps=2, seed=0))


def test_the_commands(tiny, llama, capsys):
    def run(*arguments):
        return main([*map(str, arguments), "--device=reference"]), *capsys.readouterr()

    answers = [run("generate", x, "Hi", "--max-tokens=4")[:2] for x in (llama[1], tiny)]
    assert answers[0] == answers[1]
    assert answers[0][0] == 0
    assert "is a language model, which cannot embed" in run("embed", llama[1], "Hi")[2]
    assert "holds a function" in run("generate", FIXTURES / "function-v1.lumora", "Hi")[2]
    assert "does not exist" in run("chat", "absent.lumora")[2]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_hidden_layers": 1}, r"do not fit.*nothing reads model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"do not fit.*model\.layers\.2.* is missing"),
        ({"num_hidden_layers": 10**12}, "must be at most 1,024"),
        ({"vocab_size": 300}, r"do not fit.*is \(259, 32\), not \(300, 32\)"),
        ({"architectures": ["BertModel"]}, "do not fit.*marked as language, not encoder"),
        ({"manifest": {"kind": "video"}}, "later release: upgrade"),
        ({"manifest": {"settings": {"layout": 2}}}, "later release: upgrade"),
        ({"manifest": {"settings": {"layout": 1, "defaults": {"context": "a"}}}}, "context is"),
        ({"manifest": {"programs": {}}}, "has no program 'main'"),
        ({"files": {"tokenizer.json": b"{"}}, r"altered\.lumora/tokenizer\.json is damaged"),
        ({"files": {"config.json": b"[" * 10**5}}, r"config\.json is damaged"),
    ],
)
def test_a_file_at_odds_with_itself_gets_one_line(llama, changes, expected):
    with pytest.raises(LumoraError, match=expected) as error:
        lm.load(altered(llama[1], **changes), device="reference")
    assert "\n" not in str(error.value)


def test_side_files_are_bounded(llama, monkeypatch, tmp_path):
    for module in ("reading", "writing"):
        monkeypatch.setattr(f"lumora.formats.archive.{module}.MAX_SIDE_BYTES", 1000)
    with pytest.raises(LumoraError, match="side files have over 1,000 bytes"):
        lm.load(llama[1])
    with pytest.raises(LumoraError, match="holds 1,000 bytes of side files"):
        lm.export(llama[2], tmp_path / "m.lumora")


def test_the_template_runs_in_the_sandbox(llama):
    path = altered(llama[1], files={"chat_template.jinja": b"{{ messages.__class__.__mro__ }}"})
    with pytest.raises(LumoraError, match=r"chat template in .* failed.*unsafe"):
        lm.load(path, device="reference").tokenizer.encode_chat(CHAT)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_llama, tiny_families.save_resnet])
def test_tuning_records_reach_another_cache(save, tmp_path, monkeypatch):
    def measured(model):
        reports = model.reports().values() if save is save_llama else [model.report()]
        return [x.schedule for report in reports for x in report.kernels if x.measured]

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "first"))
    lm.export(models.load(save(tmp_path / "model"), search=4), tmp_path / "m.lumora")
    shutil.rmtree(tmp_path / "first/plans")  # An earlier plan lacks what a later search found.
    expected = measured(models.load(tmp_path / "model", search=0))
    assert expected
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "second"))
    assert measured(lm.load(tmp_path / "m.lumora", search=0)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", lambda x: [*x.generate(IDS, max_tokens=8)]),
        ("sentence-transformers/all-MiniLM-L6-v2", lambda x: x.embed(["a cat", "The dogs ran."])),
        ("microsoft/resnet-50", lambda x: x.logits(x.pixels(tiny_families.picture()))),
        ("google/ddpm-cifar10-32", lambda x: x.sample(steps=2, seed=0)),
    ],
)
def test_published_models(name, job, tmp_path):
    model = models.load(name)
    lm.export(model, tmp_path / "m.lumora")
    np.testing.assert_array_equal(job(lm.load(tmp_path / "m.lumora")), job(model))
