"""A checkpoint in OpenVINO's formats: exported by Optimum Intel, and compressed by NNCF."""

import no_telemetry  # noqa: F401

# isort: split
import os
import shutil
import subprocess
import sys
from pathlib import Path

from checkpoint import Checkpoint, kept

MODEL = "openvino_model.xml"
# The exporter needs an older Transformers than Lumora's tests, so it has a folder of its own.
EXPORTER = [
    "optimum==2.3.1",
    "optimum-intel==2.4.0",
    "transformers==5.15.1",
    "huggingface-hub==1.33.0",
    "tokenizers==0.22.2",
    "httpx",
    "httpcore",
]
EXPORT = """
import sys
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig
main_export(*sys.argv[1:], task="text-generation-with-past", ov_config=OVConfig(dtype="fp16"))
"""


def openvino_folder(checkpoint: Checkpoint, mode: str, group: int) -> Path:
    """`mode` is NNCF's name, such as int4_sym. A `group` of -1 gives each row one scale."""

    def compress(folder: Path) -> None:
        import nncf
        import openvino

        exported = checkpoint.converted("openvino-fp16", lambda to: _export(checkpoint, to))
        model = openvino.Core().read_model(exported / MODEL)
        # As in Lumora, the embedding and the head keep 8 bits.
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), group_size=group)
        shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("openvino_model.*"))
        openvino.save_model(model, folder / MODEL, compress_to_fp16=False)

    return checkpoint.converted(f"openvino-{mode}-{group if group > 0 else 'rows'}", compress)


def _export(checkpoint: Checkpoint, folder: Path) -> None:
    def install(target: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
        subprocess.run([*pip, *EXPORTER], check=True, stdout=sys.stderr)

    paths = [str(kept("openvino-exporter", install)), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-c", EXPORT, checkpoint.folder, folder]
    subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
