"""Runs architectures that the library lacks, from their definitions in Transformers.

`tracing/` turns a Transformers model into a `Definition`, once. It is the only part that imports
PyTorch. `lookup.py` keeps the result in the cache, and `networks.py` and `decoder.py` run it with
the library's own attention, KV cache and quantised products.
"""
