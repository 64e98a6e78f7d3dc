"""The translators. An operator that is missing here may still be one of ONNX's functions."""

from onnx import defs

from lumora.onnx.blocks import has_body
from lumora.onnx.operators import (  # noqa: F401  (Each enters its operators in the table.)
    casts,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    signals,
)
from lumora.onnx.table import TABLE


def support() -> dict[str, str]:
    """For each standard operator: "translated", "expanded" (as ONNX defines it) or "refused"."""
    found = {}
    for schema in sorted(defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain:
            otherwise = "expanded" if has_body(schema) else "refused"
            found[schema.name] = "translated" if schema.name in TABLE else otherwise
    return found
