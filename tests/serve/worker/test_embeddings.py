import torch
from safetensors.torch import load_file, save_file
from support.tiny_families import save_bert

from lumora import models
from lumora.serve.protocol import WorkerMessage
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.embeddings import EmbeddingHandler


def test_vectors_that_are_not_finite_are_an_error(tmp_path):
    """JSON has no NaN, and in base64 one would reach a vector store unnoticed."""
    file = save_bert(tmp_path / "bert") / "model.safetensors"
    save_file({name: x * torch.nan for name, x in load_file(file).items()}, file)
    handler = EmbeddingHandler(models.load_encoder(file.parent, device="reference"), "m", 1)
    replies = []
    handler.submit(WorkerRequest(WorkerMessage({}, b'{"input": "a cat"}'), replies.append))
    handler.step()
    assert replies[-1].fields["error"]["status"] == 500
    assert "not finite" in replies[-1].fields["error"]["message"]
