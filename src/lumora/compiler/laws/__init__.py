"""Laws of algebra that lower a graph's count of operations, before it is fused into kernels.

`apply.py` lists them. Each reads a sum in index notation (`site.py`) and offers other ways to
compute it (`rewrite.py`). The one that is chosen is written back as nodes (`writing.py`).
"""
