"""A matrix product on WebGPU: the searched kernel, against one thread for each output."""

from functools import partial

import numpy as np

import harness
import lumora as lm
from lumora.backends.webgpu.adapter import open_adapter

PLAIN = """
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@compute @workgroup_size(16, 16) fn main(@builtin(global_invocation_id) at: vec3u) {
  var total = 0.0;
  for (var k = 0u; k < SIDE; k++) { total += a[at.y * SIDE + k] * b[k * SIDE + at.x]; }
  out[at.y * SIDE + at.x] = total;
}
"""


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--side", type=int, choices=[256, 512, 1024, 2048, 4096], default=512)
    args, adapter = parser.parse_args(), open_adapter()
    device, side = adapter.device, args.side
    a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    held = [*map(adapter.hold, (a, b, np.zeros_like(a)))]
    module = device.create_shader_module(code=f"const SIDE = {side}u;{PLAIN}")
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    entries = [{"binding": i, "resource": {"buffer": x.owner}} for i, x in enumerate(held)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def plain() -> None:
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(side // 16, side // 16)
        work.end()
        device.queue.submit([encoder.finish()])

    operands = lm.compile(lambda a, b: (a, b), device="webgpu", search=0)(a, b)
    searched = partial(lm.compile(lm.matmul, device="webgpu", search=args.search), *operands)
    plain()
    for name, found in ("searched", searched()), ("plain", held[2]):
        harness.require_agreement(name, found, a @ b)
    sides = {"Searched": searched, "One thread for each output": plain}
    seconds = harness.in_turns(
        {k: partial(adapter.seconds, x) for k, x in sides.items()}, args.rounds
    )
    row = {name: 1000 * x for name, x in seconds.items()}
    row["Ratio"] = row["One thread for each output"] / row["Searched"]
    harness.publish({f"{side} cubed in float32, ms": [row]}, args, adapter.description)


if __name__ == "__main__":
    main()
