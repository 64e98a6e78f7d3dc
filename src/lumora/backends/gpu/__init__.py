"""Tile programs on blocks of threads: what every GPU back end shares."""
