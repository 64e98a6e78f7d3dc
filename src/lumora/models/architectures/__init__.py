"""One file for each family of language models, saying only how it differs from Llama."""
