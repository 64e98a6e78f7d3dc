"""From a graph to a plan of kernels. Start at `pipeline.py`, which lists every pass in order."""
