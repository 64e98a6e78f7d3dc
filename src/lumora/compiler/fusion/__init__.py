"""Which nodes of a graph share a kernel, and how its weights are laid out."""
