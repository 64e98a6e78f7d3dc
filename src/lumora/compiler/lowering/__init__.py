"""From a tile program to loops over vector registers."""
