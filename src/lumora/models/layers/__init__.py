"""What the architectures are built from, beyond `lumora.nn`: named weights, the KV cache, RoPE."""
