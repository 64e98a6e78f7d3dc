"""From what a worker is told to load, to what serves it."""

from lumora.archive import Archive
from lumora.errors import LumoraError
from lumora.serve.interface import Spec
from lumora.serve.settings import MIB
from lumora.serve.worker.batching import Batcher
from lumora.serve.worker.jobs import Handler

# The interpreter and its modules, with room for a few requests.
_BASE_BYTES = 96 * MIB


def handler_for(spec: Spec) -> Handler:
    archive = Archive(spec.source)
    function = archive.function(device=spec.device, threads=spec.threads, search=spec.search)
    if function.is_stateful:
        raise LumoraError(
            "this function changes an lm.State, which callers would share and an idle worker "
            "would lose: take that as an input, and return it"
        )
    scratch = sum(function.compiled.report(*x).scratch_bytes for x in function.samples())
    handler = Batcher(function, spec)
    memory = _BASE_BYTES + archive.weight_bytes + scratch
    handler.description |= {"kind": archive.kind, "memory": memory}
    return handler
