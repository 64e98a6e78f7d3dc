"""The code that runs inside a worker process. Only workers load models and decode requests."""
