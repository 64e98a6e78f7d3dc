"""The rules that translate ATen operations to Lumora's functions. `table.py` says how to write one.

Each module in this folder registers its rules when it is imported.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
