"""Quantising a checkpoint's matrices to 8 or 4 bits, as `load(quantize=...)` does."""
