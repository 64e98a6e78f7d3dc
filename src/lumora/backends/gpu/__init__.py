"""What every GPU back end shares: tiling for thread blocks, and lowering to one thread's loops.

`backend.py` runs the passes in order. `policy.py` and `tuning.py` hold what is preferred.
"""
