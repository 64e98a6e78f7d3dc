"""`compile`, the back-end protocol, the cache and the report."""
