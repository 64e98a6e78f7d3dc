"""The `torch.compile` back end: `torch.compile(model, backend="lumora")`."""

from lumora.torch.dynamo import backend, reports

__all__ = ["backend", "reports"]
