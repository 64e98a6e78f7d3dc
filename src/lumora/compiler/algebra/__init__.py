"""Algebraic rewriting: finds equivalent forms of a region by equality saturation.

saturate.py applies the rules of rules.egg in an e-graph, and extract.py picks a few forms from it.
online.py gives the meaning of online sums, as in online softmax. guards.py keeps a rewritten sum
from overflowing, with the bounds of intervals.py. All tuning constants are in heuristics.py.
"""
