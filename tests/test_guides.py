"""Each guide runs as it is written, on published models, from an empty folder."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psutil
import pytest
from support.manual import GUIDES, blocks

import lumora as lm

# What each guide's commands and scripts must print, between them.
EXPECTED = {
    "gpus-and-clusters": ["[0. 2. 4. 6.]", "scatter", "\n80 "],
    "hub": ["scatter", '"embedding"', '"relevance_score"', "Das Haus ist kleine."],
    "new-layer": ["skipped"],
    "pytorch-and-onnx": ["Lumora", "bound by", "logits", "(1, 4, 384)"],
    "training": ["accuracy", "name=Gus; city=Rome"],
    "tuning": ["tried", "\ndecode: "],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_serving(server, port):
    while not any(x.laddr.port == port for x in psutil.Process(server.pid).net_connections()):
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(0.2)
    httpx2.get(f"http://127.0.0.1:{port}/health", timeout=600, trust_env=False).raise_for_status()


def steps(page, folder):
    """Its shell commands in order. The Python blocks are one script, which runs at the last."""
    found = blocks(page)
    script = [code for language, code in found if language == "python"]
    for language, code in found:
        if language == "py":
            (folder / "train.py").write_text(code)
        elif language == "python" and code == script[-1]:
            source = "\n".join(script)
            if not lm.devices()["cuda"].usable:
                source = source.replace('"cuda"', '"cuda-emulator"')
            (folder / "script.py").write_text(source)
            yield "python script.py"
        elif language == "sh":
            for command in code.replace("\\\n", " ").splitlines():
                # The test extra has every package, and the emulator is too slow for a real model.
                if not command.startswith("pip install"):
                    lacks_gpu = "--device cuda" in command and not lm.devices()["cuda"].usable
                    yield command.replace(" --device cuda", "") if lacks_gpu else command


@pytest.mark.parametrize(
    "page", [pytest.param(x, marks=() if "new-layer" in x else pytest.mark.slow) for x in GUIDES]
)
def test_the_guide_works(page, tmp_path):
    path, port = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", free_port()
    variables = {"PATH": path, "no_proxy": "127.0.0.1", "LUMORA_DATA": str(tmp_path / "data")}
    options = {"cwd": tmp_path, "env": os.environ | variables, "shell": True}
    printed = ""
    with ExitStack() as stack:
        for command in steps(page, tmp_path):
            command = re.sub(r"--search \d+", "--search 4", command).replace(":8000", f":{port}")
            if command.startswith("lumora serve"):
                server = subprocess.Popen(f"exec {command} --port {port}", **options)
                stack.enter_context(server)
                stack.callback(server.terminate)
                wait_until_serving(server, port)
            else:
                printed += subprocess.check_output(
                    command, text=True, stdin=subprocess.DEVNULL, **options
                )
    assert [x for x in EXPECTED[Path(page).stem] if x not in printed] == [], printed
