"""The translators from ONNX operators to Lumora's functions. `table.py` says how to write one.

An operator with no translator still works if ONNX defines it as a function of other operators.
"""

from importlib import import_module
from pkgutil import iter_modules

from onnx import defs

from lumora.onnx.parsing import is_expandable
from lumora.onnx.table import TABLE

for _module in iter_modules(__path__):  # Each registers its operators when it is imported.
    import_module(f"{__name__}.{_module.name}")


def support() -> dict[str, str]:
    """For each standard operator: "translated", "expanded" (as ONNX defines it) or "refused"."""
    found = {}
    for schema in sorted(defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain:
            otherwise = "expanded" if is_expandable(schema) else "refused"
            found[schema.name] = "translated" if schema.name in TABLE else otherwise
    return found
