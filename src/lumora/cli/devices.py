"""`lumora devices`: lists the devices that programs can run on."""

import lumora as lm
from lumora.cli import options
from lumora.cli.output import write_json, write_table


def devices(as_json: options.Json = False) -> None:
    """List the devices, and whether each can be used here."""
    found = lm.devices().items()
    if as_json:
        write_json({name: {"usable": s.usable, "description": s.description} for name, s in found})
    else:
        rows = [[name, "ready" if s.usable else "unusable", s.description] for name, s in found]
        write_table(rows, "<<<")
