"""Folders of machine code, weights and a C header, for machines that have no compiler."""

from lumora.built.building import build
from lumora.built.loading import Model, load

__all__ = ["Model", "build", "load"]
