"""Installed outside the checkout, with none of its extras, `lumora generate` answers."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import tiny_llama

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd, **variables):
    # Either would let a child reach the checkout: git sets its variables when it runs a hook.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    # This builds the wheel from a source archive, so it tests that archive too.
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder.parent)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of the working tree, so that edits count before they are committed."""
    run("git", "init", folder, cwd=folder.parent)
    git = ["git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    settings = ["-c", "user.name=Test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(*git, *settings, "commit", "--no-verify", "--message=Snapshot", cwd=ROOT)
    return f"git+{folder.as_uri()}"


def lend_dependencies(site):
    """Link in what the project declares and no more, so that an undeclared import fails."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, seen = [(text, "") for text in declared], set()
    while pending:
        text, extra = pending.pop()
        needed = Requirement(text)
        if text in seen or (needed.marker and not needed.marker.evaluate({"extra": extra})):
            continue
        seen.add(text)
        package = metadata.distribution(needed.name)
        pending += [(other, e) for other in package.requires or [] for e in ("", *needed.extras)]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))


def files_under(package):
    files = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts and path.name[0] != "."}


def test_the_wheel_has_every_file(tmp_path):
    with zipfile.ZipFile(wheel(tmp_path / "source")) as built:
        found = {Path(x).relative_to("lumora") for x in built.namelist() if x.startswith("lumora/")}
    assert found == files_under(ROOT / "src/lumora")


def test_install_lines_name_this_folder_or_a_declared_package():
    """Lumora is not on PyPI, so an install by its name would fail, or fetch a stranger's code."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {Requirement(x).name for group in extras.values() for x in group} - {"lumora"}
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("[se]*/**/*.py")]
    pattern = r"pip install ((?:'[^'\n]+' ?|[\w.-]+ ?)+)"
    lines = [line for path in files for line in re.findall(pattern, path.read_text("utf-8"))]
    assert len(lines) > 15
    for word in (word for line in lines for word in shlex.split(line)):
        if word.startswith(".") or "git+" in word:
            assert set(re.findall(r"\w+", "".join(re.findall(r"\[.*\]", word)))) <= {*extras}
        else:
            assert Requirement(word).name in declared


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_command_answers(source, tmp_path):
    home = tmp_path.resolve() / "a new venv"
    venv.create(home, symlinks=True)
    python, site = home / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-deps", source(tmp_path / "source"), cwd=tmp_path)
    lend_dependencies(site)

    imported = run(python, "-c", "import lumora; print(lumora.__file__)", cwd=tmp_path)
    assert Path(imported.strip()) == site / "lumora/__init__.py"
    assert files_under(site / "lumora") == files_under(ROOT / "src/lumora")

    model = tiny_llama.save_llama(tmp_path / "model")
    command = [home / "bin/lumora", "generate", model, "Hello", "--raw", "--max-tokens=4", "--json"]
    # The cache is empty, so the installed package has to compile from its own files.
    answer = json.loads(run(*command, cwd=tmp_path, LUMORA_CACHE=str(tmp_path / "cache")))
    ids = tiny_llama.reference_tokenizer(model).encode("Hello")
    assert answer["tokens"] == tiny_llama.reference_greedy(model, ids, 4)
