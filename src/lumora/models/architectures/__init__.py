"""One file for each architecture: its config, then its network. `families.py` lists them all."""
