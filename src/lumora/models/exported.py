"""What `lumora.export` and `lumora.load` call for a library model."""

from typing import Any

from lumora.formats import Archive, Exportable
from lumora.models.kinds import Loaded
from lumora.models.loading import load


def main_program(model: Loaded) -> Exportable:
    return model.main_graph()


def export_model(model: Loaded, path: Any) -> None:
    model.save(path)


def load_model(archive: Archive, **options: Any) -> Any:
    return load(archive, **options)
