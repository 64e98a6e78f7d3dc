"""A library model in a `.lumora` file: its config, its tokenizer and its weights by name."""
