"""An imported encoder or classifier: one program, with no cache."""

import lumora as lm
from lumora import nn
from lumora.graph import high
from lumora.models.checkpoints.weights import Weights
from lumora.models.importing.definition import Definition, LibraryOp
from lumora.models.importing.replay import Replay


class ImportedNetworkConfig:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        if "ids" in definition.inputs:
            self.vocab_size = definition.settings.size("vocab_size")
            self.max_position_embeddings = high(definition.inputs["ids"].shape[1])
            self.hidden_size = definition.output.shape[-1]


class ImportedNetwork:
    """Takes the same arguments as the library's own encoder or classifier."""

    def __init__(self, config: ImportedNetworkConfig, weights: Weights) -> None:
        self._definition, self._weights = config.definition, weights

    def __call__(self, *arguments: lm.Tensor) -> lm.Tensor:
        given = dict(zip(self._definition.inputs, arguments, strict=True))
        definition = self._definition.for_shapes({name: x.shape for name, x in given.items()})
        replay = Replay(definition, self._supply)
        for name, x in given.items():
            replay.bind(definition.inputs[name], x)
        return replay.value(definition.output)

    def _supply(self, op: LibraryOp, operands: list[lm.Tensor]) -> lm.Tensor:
        weight = lm.asarray(self._weights.view(op.weight, self._definition.shapes[op.weight]))
        if op.kind == "embedding":
            return weight[operands[0]]
        if op.kind == "experts":
            x, experts = operands
            chosen = weight.reshape(op.settings.size("experts"), -1, x.shape[-1])[experts]
            return lm.sum(chosen.astype(lm.float32) * x[:, :, None], axis=-1)
        return nn.linear(operands[0], weight.astype(lm.float32)) if op.kind == "linear" else weight
