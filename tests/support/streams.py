"""Another library's stream on a stand-in driver, which runs only when something waits for it."""

import ctypes

import numpy as np

# What the other library passes to `__dlpack__`: a stream of its own, the default one, or none.
NAMED_STREAMS = [0x1000, 1, None, -1]


def check_a_result_outlives_its_readers(add_one, stand_in):
    """The reader drops the result once its copy is queued, and Lumora then needs memory again."""
    x = np.arange(1000.0)
    for stream in NAMED_STREAMS:
        result, seen = add_one(x), np.zeros_like(x)
        capsule = result.__dlpack__(stream=stream)
        ends = map(ctypes.c_void_p, (seen.ctypes.data, result.__device_array__.address))
        stand_in.copy_on_other_stream(*ends, ctypes.c_size_t(x.nbytes))
        del result, capsule
        add_one(-x)
        stand_in.finish_other_stream()
        np.testing.assert_array_equal(seen, x + 1, err_msg=f"named stream {stream}")
