"""The manual's Python examples run, its commands exist, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer
from support import onnx_text, tiny_families, tiny_speech
from support.manual import GUIDES, PAGES, ROOT, blocks, examples
from support.ranks import MPIEXEC
from support.tiny_architectures import save_t5
from support.tiny_llama import save_llama
from support.tiny_smolvlm import save_smolvlm

import lumora as lm
from lumora import models, rl
from lumora.cli.app import app
from lumora.onnx.table import TABLE
from lumora.runtime import compiled

SELF_CONTAINED = [
    "README.md",
    *(f"docs/{x}.md" for x in ("export", "functions", "python", "reports", "training")),
]
WITH_MODELS = [
    f"docs/{name}.md"
    for name in ("families", "finetune", "models", "speculation", "speech", "transformers")
]
# These are (page, language). A `py` block is a fragment that stands apart from its page's program.
WITH_THEIR_OWN_TEST = [(f"docs/{name}.md", "python") for name in ("onnx", "rl", "scaling", "torch")]
WITH_THEIR_OWN_TEST += [("docs/export.md", "py")]
# Examples that run in another folder of tests, and why.
ELSEWHERE = {
    ("docs/adding-a-model.md", "python"): ("models", "it is held to Transformers"),
    ("docs/build.md", "python"): ("built", "they need a built folder"),
    ("docs/build.md", "py"): ("built", "it needs a process without Lumora"),
    ("docs/build.md", "c"): ("built", "it needs a built folder to link with"),
    ("docs/how-it-works.md", "python"): ("compiler", "the page's rules are checked against them"),
    ("docs/openai.md", "python"): ("serve", "it needs a running server"),
}
NOT_RUN = {
    "json": "it is data",
    "mermaid": "it is a diagram",
    "text": "it is output or pseudocode",
    "sh": "it would download models or start servers, so only its commands and flags are checked",
}


def test_every_example_is_run_or_has_a_reason_not_to_be():
    """`test_guides.py` runs the guides, with their shell commands."""
    found = {(page, language) for page in {*PAGES} - {*GUIDES} for language, _ in blocks(page)}
    run_here = {(page, "python") for page in SELF_CONTAINED + WITH_MODELS}
    expected = {*run_here, *WITH_THEIR_OWN_TEST, *ELSEWHERE}
    assert {pair for pair in found if pair[1] not in NOT_RUN} == expected
    for (page, _), (folder, _) in ELSEWHERE.items():
        tests = (ROOT / "tests" / folder).rglob("*.py")
        assert any(Path(page).name in x.read_text("utf-8") for x in tests), f"nothing runs {page}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's examples in an empty folder, and returns their variables.

    A refusal that an example hides, or a fall-back to PyTorch, would leave no program built.
    """
    programs, build = [], compiled.build_program

    def build_and_count(*args):
        programs.append(build(*args))
        return programs[-1]

    def run(code, **given):
        before = len(programs)
        exec(code, given)
        assert len(programs) > before, "the examples compiled nothing"
        return given

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compiled, "build_program", build_and_count)
    return run


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_the_examples_run(run, page):
    run(examples(page))


@pytest.mark.parametrize("page", WITH_MODELS)
def test_the_examples_run_on_tiny_models(run, page, monkeypatch):
    """A folder stands in for each model on the Hub."""
    code = examples(page)
    for model, save in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": save_llama,
        "HuggingFaceTB/SmolVLM-256M-Instruct": save_smolvlm,
        "sentence-transformers/all-MiniLM-L6-v2": tiny_families.save_bert,
        "cross-encoder/ms-marco-MiniLM-L6-v2": lambda x: tiny_families.save_relative(
            x, "bert", "a"
        ),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
            lambda x: tiny_families.save_relative(x, "distilbert", "ab")
        ),
        "openai/whisper-base": tiny_speech.save_whisper,
        "google/flan-t5-small": save_t5,
        "microsoft/resnet-50": tiny_families.save_resnet,
        "google/ddpm-cifar10-32": tiny_families.save_diffusion,
    }.items():
        if model in code:
            Path(model).mkdir(parents=True)
            save(Path(model))
    tiny_families.picture().save("photo.jpg")
    Path("talk.wav").write_bytes(tiny_speech.encoded(tiny_speech.chirp(1)[None]))
    Path("chats.jsonl").write_text('{"prompt": "2 + 2 =", "completion": " 4"}\n' * 4)
    for name in ("load", "finetune"):
        monkeypatch.setattr(models, name, partial(getattr(models, name), device="reference"))
    run(code.replace(".sample(4, seed=0)", ".sample(4, seed=0, steps=2)"))


def test_the_example_for_onnx_runs(run):
    names = ["input_ids", "attention_mask", "token_type_ids"]
    ports = [f"int64[batch_size, sequence_length] {name}" for name in names]
    body = "both = Add(input_ids, token_type_ids) last_hidden_state = Mul(both, attention_mask)"
    graph = f"({', '.join(ports)}) => (int64[?, ?] last_hidden_state) {{ {body} }}"
    onnx.save(onnx_text.model(graph), "model.onnx")
    ids = np.arange(6).reshape(2, 3)
    found = run(examples("docs/onnx.md"), ids=ids, mask=ids % 2, types=ids * 0)
    np.testing.assert_array_equal(found["hidden"], ids * (ids % 2))


def test_the_example_for_pytorch_runs(run):
    model, x, labels = torch.nn.Linear(3, 2), torch.ones(4, 3), torch.ones(4, 2)
    code = examples("docs/torch.md").replace('"search": 30', '"search": 0')
    run(code, torch=torch, model=model, x=x, labels=labels, loss_function=torch.dist)
    (expected,) = torch.autograd.grad(torch.dist(model(x), labels), model.weight)
    torch.testing.assert_close(model.weight.grad, expected)


def test_the_example_of_a_pt2_file_has_a_dynamic_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    source = examples("docs/export.md", "py")  # The one before it needs a tokenizer.
    exec(source[source.index("shapes =") :], {"torch": torch, "model": model, "x": x})
    lm.export(torch.export.load("model.pt2"), "model.lumora", batch="batch")
    found = lm.load("model.lumora", device="reference")(x[:3].numpy())
    np.testing.assert_allclose(found, model(x[:3]).detach(), atol=1e-6)


def test_the_examples_for_reinforcement_learning_run_briefly(run, monkeypatch):
    brief = {
        "updates": 1,
        "instances": 2,
        "steps": 2,
        "epochs": 1,
        "minibatches": 1,
        "hidden": (4,),
    }
    monkeypatch.setattr(rl, "PPO", partial(rl.PPO, **brief))
    monkeypatch.setattr(lm, "compile", partial(lm.compile, device="reference"))
    first_example = next(code for language, code in blocks("docs/rl.md") if language == "python")
    assert run(first_example)["histories"].episodes.shape == (16, 1)  # tests/rl runs the others.


def test_the_examples_for_a_mesh_run():
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", examples("docs/scaling.md")]
    subprocess.run(command, check=True, timeout=300, stdin=subprocess.DEVNULL)


def test_the_commands_in_shell_examples_have_those_flags():
    scripts = "".join(code for page in PAGES for kind, code in blocks(page) if kind == "sh")
    lines = re.findall(
        r"(?:^| )lumora ([a-z][^|&;\n]*)", scripts.replace("\\\n", " "), re.MULTILINE
    )
    assert len(lines) > 10
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while words and not words[0].startswith("-") and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for x in command.params for flag in (*x.opts, *x.secondary_opts)}
        used = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
        assert used <= {*flags, "--help"}, f"lumora {line}"


@pytest.mark.parametrize("package", ["lumora.formats", "lumora.storage"])
def test_the_page_for_extensions_lists_the_public_names(package):
    section = (ROOT / "docs/extending.md").read_text("utf-8").partition(f"## `{package}`")[2]
    cells = re.findall(r"^\| (`.*?) \|", section.partition("\n## ")[0], re.MULTILINE)
    listed = set(re.findall(r"`(\w+)", " ".join(cells)))
    assert listed
    assert listed == set(import_module(package).__all__)


def test_the_list_of_what_is_supported_is_current():
    """ONNX's part follows the installed release of it, and so is left out."""
    generated = runpy.run_path(str(ROOT / ".ci/supported.py"))["page"]()
    written = (ROOT / "docs/supported.md").read_text("utf-8")
    assert written.partition("## ONNX")[0] == generated.partition("## ONNX")[0], "run make docs"
    assert TABLE
    assert all(f"`{name}`" in written for name in TABLE)


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings}


def test_links_lead_to_files_and_headings():
    link, broken = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)"), []
    for page in (ROOT / x for x in [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"]):
        for name, anchor in link.findall(page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
