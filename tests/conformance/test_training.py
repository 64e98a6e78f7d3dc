import numpy as np
import torch
from support.cases import sample
from support.twins import assert_close, from_torch

import lumora as lm
from lumora import nn, train


def test_training_steps_match_pytorch_and_resume_exactly(device, tmp_path):
    model = nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm(3), lm.relu)
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 3, bias=False), torch.nn.BatchNorm1d(3), torch.nn.ReLU()
    twin, x, labels = torch.nn.Sequential(*layers), sample((8, 5)), np.arange(8) % 3

    def loss(params, x, labels, *, statistics):
        logits, statistics = model.train(params, x, statistics=statistics)
        return nn.cross_entropy(logits, labels), statistics

    params, statistics = from_torch(twin.named_parameters()), model.init_statistics()
    trainer = train.Trainer(loss, params, train.AdamW(0.05), statistics=statistics, device=device)
    peer = torch.optim.AdamW(twin.parameters(), 0.05)
    for _ in range(3):
        trainer.save(tmp_path / "run")
        expected = torch.nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(labels))
        peer.zero_grad()
        expected.backward()
        peer.step()
        assert_close(trainer.step(x, labels), expected, 1e-4)
    reached = trainer.params, trainer.statistics
    assert_close(reached, (dict(twin.named_parameters()), dict(twin.named_buffers())), 1e-4)
    trainer.restore(tmp_path / "run")
    trainer.step(x, labels)
    assert_close((trainer.params, trainer.statistics), reached, 0)
