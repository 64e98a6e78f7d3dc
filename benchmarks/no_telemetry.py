"""Importing this turns off what the peers would report to their makers. Import it before them.

Child processes inherit the settings, and nothing is written to the user's files.
"""

import os

os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",  # OpenVINO sends an event as soon as it is imported.
    NNCF_CI="1",  # NNCF then replaces its sender by a stub.
    ORT_DISABLE_TELEMETRY="1",  # ONNX Runtime, and its GenAI library.
    HF_HUB_DISABLE_TELEMETRY="1",
)
