"""RoBERTa, XLM-R and CamemBERT: BERT with fairseq's positions, and a head with no pooler."""

import lumora as lm
from lumora.models.architectures.bert import Bert, BertConfig
from lumora.models.checkpoints.settings import Settings


class RobertaConfig(BertConfig):
    """Positions start after `pad_token_id`, so the longest input is shorter than their table."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.pad_token_id = settings.size("pad_token_id", 1, minimum=0)
        self.position_rows = self.max_position_embeddings
        self.max_position_embeddings -= self.pad_token_id + 1
        has_room = self.max_position_embeddings > 0
        settings.expect(has_room, "max_position_embeddings", "more than pad_token_id + 1")


class Roberta(Bert):
    config: RobertaConfig
    base_model_prefix = "roberta"

    def position_embeddings(self, ids: lm.Tensor) -> lm.Tensor:
        """A padding token takes no position, wherever it is."""
        padding = self.config.pad_token_id
        counts = (ids != padding).astype(lm.int32)
        positions = lm.cumulative_sum(counts, axis=1) * counts + padding
        return self.table("position", self.config.position_rows)[positions]

    def head(self, x: lm.Tensor) -> lm.Tensor:
        x = lm.tanh(self.linear(x, "classifier.dense", self.config.hidden_size))
        return self.linear(x, "classifier.out_proj", self.config.num_labels)
