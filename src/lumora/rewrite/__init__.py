"""Regions in index form, and the space of equal expressions that the rules open."""
