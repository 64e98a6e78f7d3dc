"""The `lumora` command."""

from lumora.cli.app import main

__all__ = ["main"]
