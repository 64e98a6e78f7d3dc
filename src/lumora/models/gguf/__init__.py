"""Loads GGUF files, the format of llama.cpp and Ollama. Start with `source`.

`header` reads the file. `translation` maps its settings to Transformers', `tensors` its weights and
`vocabulary` its tokenizer. Quantised types are split by `formats`, and multiplied by `blocks`.
"""
