"""Finding a model's files, and reading its settings and weights from them."""
