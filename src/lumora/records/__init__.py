"""Tuning records: what the autotuner has measured, and a JSON file to carry it elsewhere."""

from lumora.records.transfer import Counts, export, import_

__all__ = ["Counts", "export", "import_"]
