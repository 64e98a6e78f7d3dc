"""The manual's way from a PyTorch model to an answer, as it is written there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch


def test_from_a_pytorch_model_to_an_answer(serve, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    model.forward = lambda x: model[0](x)
    rows = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=rows)
    torch.export.save(program, tmp_path / "model.pt2")
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    commands, url = (
        re.search(r"```sh\n(lumora export.*?)```", page, re.DOTALL)[1],
        serve(device="cpu").url,
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", commands.replace("http://127.0.0.1:8000", url)],
        cwd=tmp_path,
        env=os.environ | {"LUMORA_URL": url, "PATH": path, "no_proxy": "*"},
        text=True,
    )
    answer = json.loads(printed.splitlines()[-1])["outputs"][0]["data"]
    np.testing.assert_allclose(answer, model(torch.arange(1.0, 5)).detach(), atol=1e-5)
