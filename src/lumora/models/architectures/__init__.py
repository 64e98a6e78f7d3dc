"""One file for each network. A language model says only how it differs from Llama."""
