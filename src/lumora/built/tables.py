"""Prints a model's programs and plans as the C data that `tables.h` declares."""

from collections.abc import Iterator, Sequence

from lumora.backends.cpu.encoding import encode
from lumora.built.c_source import array, braces, expression, string, struct
from lumora.built.processors import TargetProcessor
from lumora.built.programs import Bucket, EntryPoint
from lumora.built.weights_file import WeightsFile
from lumora.storage import digest

_PLACE_SHIFT = 40  # As in `tables.h`.


def _kernel_name(source: str) -> str:
    return f"kernel_{digest(source)}"


def with_unique_symbols(source: str) -> str:
    """A kernel's source with its two functions renamed, so that many can be linked together."""
    name = _kernel_name(source)
    return f"#define lumora_tile {name}_tile\n#define lumora_count {name}_count\n{source}"


def print_tables(
    programs: Sequence[EntryPoint],
    weights: WeightsFile,
    processor: TargetProcessor,
    threads: int,
    description: str,
) -> Iterator[str]:
    buckets = [bucket for program in programs for bucket in program.buckets]
    for name in dict.fromkeys(_kernel_name(x) for bucket in buckets for x in bucket.sources):
        yield f"tile_function {name}_tile;\ncount_function {name}_count;\n"
    for number, bucket in enumerate(buckets):
        yield f"static void derive{number}(const int64_t *sizes, int64_t *values) {{\n"
        for i, value in enumerate(bucket.derived):
            yield f"  values[{i}] = {expression(value, bucket.sizes)};\n"
        yield "}\n"
    model = struct(
        description=string(description),
        processor=string(processor.name),
        digest=string(weights.digest),
        threads=threads,
        weight_bytes=weights.weight_bytes,
        state_bytes=weights.state_bytes,
        program_count=len(programs),
        bucket_count=len(buckets),
        state_count=len(weights.states),
        programs=array("Program", _programs(programs)),
        buckets=array("Bucket", (_bucket(i, x, weights) for i, x in enumerate(buckets))),
        states=array("State", weights.states),
    )
    yield f"static const Feature *const FEATURES = {processor.features_as_c};\n"
    yield f"static const Model MODEL = {model};\n"


def _programs(programs: Sequence[EntryPoint]) -> Iterator[str]:
    first_bucket = 0
    for program in programs:
        yield struct(
            sizes=len(program.sizes),
            inputs=len(program.arrays),
            outputs=len(program.outputs),
            first_bucket=first_bucket,
            buckets=len(program.buckets),
            size_names=array("const char *", map(string, program.sizes)),
            max_sizes=array("int64_t", program.sizes.values()),
            ranks=array("int64_t", (len(port.shape) for port in program.outputs.values())),
            is_empty=array("bool", (int(0 in port.shape) for port in program.arrays.values())),
        )
        first_bucket += len(program.buckets)


def _bucket(number: int, bucket: Bucket, weights: WeightsFile) -> str:
    graph, plan, names = bucket.graph, bucket.plan, map(_kernel_name, bucket.sources)
    places = [weights.places[pair] for pair in bucket.layouts.items()]
    # Addresses are unknown until the model is opened, so the words get placeholders.
    per_call = [None] * (1 + len(graph.outputs) + len(graph.inputs))  # The first is the arena.
    slots = [*per_call, *(i << _PLACE_SHIFT for i in range(len(places)))]
    words = encode(plan.steps, [(0, 0)] * len(bucket.sources), slots)
    return "\n" + struct(
        ranges=array("Range", (braces([size.low, size.high]) for size in bucket.sizes)),
        derive=f"derive{number}",
        conditions=len(graph.conditions),
        lengths=len(bucket.lengths),
        values=len(bucket.derived),
        messages=array("const char *", (string(message) for _, message in graph.conditions)),
        words=array("int64_t", words),
        word_count=len(words),
        kernels=array("Kernel", (f"{{{x}_tile, {x}_count}}" for x in names)),
        places=array("Place", places),
        place_count=len(places),
        size_count=plan.size_count,
        arena_bytes=plan.arena_bytes,
        scratch_bytes=bucket.scratch_bytes,
        has_checks=int(bucket.has_checks),
    )
