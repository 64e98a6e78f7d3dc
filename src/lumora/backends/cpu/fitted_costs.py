"""Nanoseconds for each of the features. `benchmarks/fit_cost_model.py` writes this."""

# Measured on: Intel(R) Xeon(R) Processor @ 2.60GHz, AVX-512, 2 threads.
FITTED = {
    "issue": 0.266,
    "map issue": 0.339,
    "loads": 0.189,
    "split": 0.215,
    "loops": 1.03,
    "conflicts": 0.19,
    "resident": 0.00678,
    "written": 0.00947,
    "gather": 0.371,
    "branches": 0.213,
    "spills": 0.4,
    "ends": 0.0651,
    "near": 0.000565,
    "far": 0.00968,
    "cold": 0.0481,
    "hidden": 0.00704,
    "one stream": 0.0328,
    "restarts": 33.4,
    "runs": 0.422,
    "strided": 0.324,
    "tiles": 21.4,
    "waves": 120,
}
