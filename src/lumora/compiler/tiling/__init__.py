"""Tiling: from a region to a tile program. `tiler.py` is the entry point.

These passes know what is legal. What is preferred is behind `compiler/policy/interface.py`.
"""
