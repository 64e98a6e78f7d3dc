"""Imports egglog's Rust core without the Python interface around it, which Lumora does not use.

That interface takes longer to import than most programs take to saturate.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

_NAME = "egglog.bindings"


@cache
def bindings() -> ModuleType:
    package = None if "egglog" in sys.modules else find_spec("egglog")
    spec = package and PathFinder.find_spec(_NAME, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return import_module(_NAME)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.pop(_NAME, None)  # Else a later `import egglog` would lack this attribute.
    return module
