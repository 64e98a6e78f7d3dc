"""Layers, whose parameters are plain trees of tensors."""
