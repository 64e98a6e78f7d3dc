"""A model's plans as the C data that `tables.h` describes."""

from collections.abc import Iterator, Sequence

from lumora.backends.cpu.encoding import encode
from lumora.built.literals import array, braces, expression, string
from lumora.built.memory import Memory
from lumora.built.processors import Processor
from lumora.built.programs import Bucket, EntryPoint
from lumora.storage import digest

_PLACE_SHIFT = 40  # As in `tables.h`.


def kernel_name(source: str) -> str:
    return f"kernel_{digest(source)}"


def renamed(source: str) -> str:
    """A kernel whose two functions can lie in one library with those of others."""
    name = kernel_name(source)
    return f"#define lumora_tile {name}_tile\n#define lumora_count {name}_count\n{source}"


def print_tables(
    programs: Sequence[EntryPoint],
    memory: Memory,
    processor: Processor,
    threads: int,
    description: str,
) -> str:
    buckets = [bucket for program in programs for bucket in program.buckets]
    kernels = dict.fromkeys(kernel_name(x) for bucket in buckets for x in bucket.sources)
    model = [
        *(string(description), string(processor.name), string(memory.digest)),
        *(threads, memory.weight_bytes, memory.state_bytes),
        *map(len, (programs, buckets, memory.states)),
        array("Program", _programs(programs)),
        array("Bucket", (_bucket(i, bucket, memory) for i, bucket in enumerate(buckets))),
        array("State", map(braces, memory.states)),
    ]
    lines = [
        *(f"tile_function {name}_tile;\ncount_function {name}_count;" for name in kernels),
        *(_derive(i, bucket) for i, bucket in enumerate(buckets)),
        f"static const Feature *const FEATURES = {processor.feature_list};",
        f"static const Model MODEL = {braces(model)};",
    ]
    return "\n".join(lines) + "\n"


def _programs(programs: Sequence[EntryPoint]) -> Iterator[str]:
    first = 0
    for program in programs:
        inputs, outputs = program.arrays, program.outputs.values()
        yield braces(
            [
                *(len(program.sizes), len(inputs), len(outputs), first, len(program.buckets)),
                array("const char *", map(string, program.sizes)),
                array("int64_t", program.sizes.values()),
                array("int64_t", (len(port.shape) for port in outputs)),
                array("bool", (int(0 in port.shape) for port in inputs.values())),
            ]
        )
        first += len(program.buckets)


def _derive(number: int, bucket: Bucket) -> str:
    lines = [
        f"static void derive{number}(const int64_t *sizes, int64_t *values) {{",
        *(f"  values[{i}] = {expression(x, bucket.sizes)};" for i, x in enumerate(bucket.derived)),
    ]
    return "\n".join([*lines, "}"])


def _bucket(number: int, bucket: Bucket, memory: Memory) -> str:
    graph, plan = bucket.graph, bucket.plan
    first = 1 + len(graph.outputs) + len(graph.inputs)
    places = [memory.places[pair] for pair in bucket.held.items()]
    slots = [*[None] * first, *(i << _PLACE_SHIFT for i in range(len(places)))]
    words = encode(plan.steps, [(0, 0)] * len(bucket.sources), slots)
    names = map(kernel_name, bucket.sources)
    return "\n" + braces(
        [
            array("Range", (braces([size.low, size.high]) for size in bucket.sizes)),
            f"derive{number}",
            *map(len, (graph.conditions, bucket.lengths, bucket.derived)),
            array("const char *", (string(complaint) for _, complaint in graph.conditions)),
            array("int64_t", words),
            len(words),
            array("Kernel", (braces([f"{name}_tile", f"{name}_count"]) for name in names)),
            array("Place", map(braces, places)),
            *(len(places), plan.size_count, plan.arena_bytes, bucket.scratch_bytes),
        ]
    )
