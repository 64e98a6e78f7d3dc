"""DistilBERT: BERT under other names, with no token types, and ReLU in its head."""

import lumora as lm
from lumora.models.architectures.bert import Bert, BertConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.activations import TANH_GELUS


class DistilBertConfig(BertConfig):
    """`sinusoidal_pos_embds` needs no code, since the checkpoint holds that table too."""

    def __init__(self, settings: Settings) -> None:
        dim = settings.size("dim", settings.get("hidden_size", 768))
        heads = settings.size("n_heads", settings.get("num_attention_heads", 12))
        settings.expect(dim % heads == 0, "n_heads", "a divisor of dim")
        as_bert = settings.with_values(
            hidden_act=settings.only("activation", "gelu", *TANH_GELUS, "relu"),
            hidden_size=dim,
            intermediate_size=settings.size("hidden_dim", 3072),
            num_hidden_layers=settings.count("n_layers", settings.get("num_hidden_layers", 6)),
            num_attention_heads=heads,
            layer_norm_eps=1e-12,
        )
        super().__init__(as_bert)
        self.type_vocab_size = 0


class DistilBert(Bert):
    base_model_prefix, layers = "distilbert", "transformer.layer"
    projections = "attention.q_lin", "attention.k_lin", "attention.v_lin"
    attention_output = "attention.out_lin", "sa_layer_norm"
    intermediate = "ffn.lin1"
    mlp_output = "ffn.lin2", "output_layer_norm"

    def head(self, x: lm.Tensor) -> lm.Tensor:
        x = lm.relu(self.linear(x, "pre_classifier", self.config.hidden_size))
        return self.linear(x, "classifier", self.config.num_labels)
