"""Running many sequences on one model: the pages of its cache, its steps, and whose turn it is."""
