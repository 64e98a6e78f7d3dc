"""The tables of BERT and its relatives, by the `model_type` in config.json."""

from lumora.models.architectures.bert import Bert, BertConfig
from lumora.models.architectures.family import Family
from lumora.models.kinds import ENCODER

ENCODERS = {
    "bert": Family(
        ENCODER, BertConfig, Bert, ["BertModel", "BertForMaskedLM", "BertForPreTraining"]
    ),
}
TEXT_CLASSIFIERS: dict[str, Family] = {}
