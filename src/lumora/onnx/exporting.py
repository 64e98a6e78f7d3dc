"""The name by which `lumora.export` and the command line find `to_exportable`."""

from lumora.onnx.model import to_exportable

onnx_program = to_exportable
