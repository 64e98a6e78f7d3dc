import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import onnx_text, tiny_families
from support.manual import ROOT, examples
from support.ranks import MPIEXEC
from support.tiny_llama import save_llama
from support.tiny_smolvlm import save_smolvlm

from lumora import models
from lumora.onnx.table import TABLE

# Their code runs among the tests of their subjects, which have the servers and files it needs.
ELSEWHERE = {"build", "how-it-works", "openai", "rl"}
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
ALONE = ["export", "functions", "python", "training"]
WITH_MODELS = ["families", "finetune", "models"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in ALONE)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})


def test_no_page_with_code_is_left_out():
    pages = {x.stem for x in ROOT.glob("docs/*.md") if "```python" in x.read_text("utf-8")}
    assert pages == {*ELSEWHERE, *ALONE, *WITH_MODELS, "onnx", "scaling", "torch"}


@pytest.mark.parametrize("name", WITH_MODELS)
def test_the_examples_run_on_tiny_models(name, tmp_path, monkeypatch):
    """A folder stands in for each model on the Hub."""
    monkeypatch.chdir(tmp_path)
    code = examples(f"docs/{name}.md")
    for model, save in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": save_llama,
        "HuggingFaceTB/SmolVLM-256M-Instruct": save_smolvlm,
        "sentence-transformers/all-MiniLM-L6-v2": tiny_families.save_bert,
        "microsoft/resnet-50": tiny_families.save_resnet,
        "google/ddpm-cifar10-32": tiny_families.save_diffusion,
    }.items():
        if model in code:
            Path(model).mkdir(parents=True)
            save(Path(model))
    tiny_families.picture().save("photo.jpg")
    Path("chats.jsonl").write_text('{"prompt": "2 + 2 =", "completion": " 4"}\n' * 4)
    for function in ("load", "finetune"):
        monkeypatch.setattr(
            models, function, partial(getattr(models, function), device="reference")
        )
    exec(code, {})


def test_the_example_for_onnx_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ports = [f"int64[batch_size, sequence_length] {name}" for name in INPUTS]
    body = "both = Add(input_ids, token_type_ids) last_hidden_state = Mul(both, attention_mask)"
    graph = f"({', '.join(ports)}) => (int64[?, ?] last_hidden_state) {{ {body} }}"
    onnx.save(onnx_text.model(graph), "model.onnx")
    ids = np.arange(6).reshape(2, 3)
    exec(examples("docs/onnx.md"), found := {"ids": ids, "mask": ids % 2, "types": ids * 0})
    np.testing.assert_array_equal(found["hidden"], ids * (ids % 2))


def test_the_example_for_pytorch_runs():
    model, x, labels = torch.nn.Linear(3, 2), torch.ones(4, 3), torch.ones(4, 2)
    given = {"torch": torch, "model": model, "x": x, "labels": labels, "loss_function": torch.dist}
    exec(examples("docs/torch.md").replace('"search": 30', '"search": 0'), given)
    (expected,) = torch.autograd.grad(torch.dist(model(x), labels), model.weight)
    torch.testing.assert_close(model.weight.grad, expected)


def test_the_examples_for_a_mesh_run():
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", examples("docs/scaling.md")]
    subprocess.run(command, check=True, timeout=300, stdin=subprocess.DEVNULL)


def test_the_list_of_what_is_supported_is_current():
    """ONNX's part follows the installed release of it, and so is left out."""
    generated = runpy.run_path(str(ROOT / ".ci/supported.py"))["page"]()
    written = (ROOT / "docs/supported.md").read_text("utf-8")
    assert written.partition("## ONNX")[0] == generated.partition("## ONNX")[0], "run make docs"
    assert all(f"`{name}`" in written for name in TABLE)


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
