"""GGUF files, as llama.cpp and Ollama keep their models."""
