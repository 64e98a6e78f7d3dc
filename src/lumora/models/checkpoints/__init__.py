"""Finding a model's files, and reading its settings, weights and adapters from them."""
