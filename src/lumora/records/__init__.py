"""Tuning records: what the autotuner has measured, and a JSON file to carry it elsewhere."""

from lumora.records.transfer import export, import_

__all__ = ["export", "import_"]
