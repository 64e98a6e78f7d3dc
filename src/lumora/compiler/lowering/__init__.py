"""Lowering: from a tile program to the loop IR. `lower.py` is the entry point for CPUs."""
