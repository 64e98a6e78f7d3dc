"""The tables of BERT and its relatives, by the `model_type` in config.json."""

from collections.abc import Callable
from functools import partial

import lumora as lm
from lumora.models.architectures.bert import Bert, BertConfig
from lumora.models.architectures.distilbert import DistilBert, DistilBertConfig
from lumora.models.architectures.family import Family
from lumora.models.architectures.mpnet import MPNet, MPNetConfig
from lumora.models.architectures.roberta import Roberta, RobertaConfig
from lumora.models.checkpoints.weights import Weights
from lumora.models.kinds import ENCODER, TEXT_CLASSIFIER

# Each has its config, its network, and the prefix of its class names in Transformers.
_RELATIVES: dict[str, tuple[type[BertConfig], type[Bert], str]] = {
    "bert": (BertConfig, Bert, "Bert"),
    "camembert": (RobertaConfig, Roberta, "Camembert"),
    "distilbert": (DistilBertConfig, DistilBert, "DistilBert"),
    "mpnet": (MPNetConfig, MPNet, "MPNet"),
    "roberta": (RobertaConfig, Roberta, "Roberta"),
    "xlm-roberta": (RobertaConfig, Roberta, "XLMRoberta"),
}


def _classifier(body: type[Bert], config: BertConfig, weights: Weights) -> Callable[..., lm.Tensor]:
    return body(config, weights).classify


ENCODERS = {
    model_type: Family(ENCODER, config, body, [f"{name}Model", f"{name}ForMaskedLM"])
    for model_type, (config, body, name) in _RELATIVES.items()
}
ENCODERS["bert"].classes.append("BertForPreTraining")
TEXT_CLASSIFIERS = {
    model_type: Family(
        TEXT_CLASSIFIER, config, partial(_classifier, body), [f"{name}ForSequenceClassification"]
    )
    for model_type, (config, body, name) in _RELATIVES.items()
}
