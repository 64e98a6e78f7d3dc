"""The autotuner: it gives choices to the pipeline, checks and times the results, and remembers."""
