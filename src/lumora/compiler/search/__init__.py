"""Proposes choices, times them, checks them against a reference, and remembers."""
