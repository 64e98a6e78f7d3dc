"""Small random checkpoints, each saved by the library that defines its format."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = "the a cat dog sat ran on under mat bridge and then ##s . query :"


def shaken(module):
    """Norms start at one and biases at zero, which would hide a parameter that is not used."""
    for name, x in module.state_dict().items():
        if x.is_floating_point() and x.ndim == 1:
            x += torch.rand_like(x) / 2 - (0 if "running_var" in name else 0.25)
    return module.eval()


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save_bert(folder, kind="BertModel", **settings):
    """In the layout of all-MiniLM-L6-v2, with room for 24 positions and a cut at 12."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.BertConfig(
        vocab_size=len(words),
        max_position_embeddings=24,
        initializer_range=0.3,
        **sizes,
        **settings,
    )
    shaken(getattr(transformers, kind)(config)).save_pretrained(folder)
    vocabulary = {word: i for i, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    list_modules(folder, "Pooling", "Normalize")
    (folder / "1_Pooling").mkdir()
    edit(
        folder / "1_Pooling/config.json", word_embedding_dimension=16, pooling_mode_mean_tokens=True
    )
    edit(folder / "sentence_bert_config.json", max_seq_length=12, do_lower_case=False)
    return folder


def list_modules(folder, *kinds):
    modules = [
        dict(
            idx=i,
            name=str(i),
            path=f"{i}_{x}" if i else "",
            type=f"sentence_transformers.models.{x}",
        )
        for i, x in enumerate(["Transformer", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def save_resnet(folder, **settings):
    torch.manual_seed(0)
    sizes = dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    labels = dict(enumerate(["ant", "bee", "cow, heifer", "doe", "eel", "fox"]))
    config = transformers.ResNetConfig(**sizes | {"id2label": labels} | settings)
    shaken(transformers.ResNetForImageClassification(config)).save_pretrained(folder)
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 18}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.25]
    )
    processor.save_pretrained(folder)
    return folder


def picture(width=45, height=31):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def save_diffusion(folder, **settings):
    import diffusers

    torch.manual_seed(0)
    sizes = dict(sample_size=4, block_out_channels=(8, 16), norm_num_groups=2, layers_per_block=1)
    blocks = dict(
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    unet = shaken(diffusers.UNet2DModel(**sizes | blocks | settings))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return unet


def assert_agrees(ours, theirs, tolerance=1e-4):
    """No element is further off than this share of the largest."""
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    assert ours.shape == theirs.shape
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"off by {error:.1e} of the largest value")
    assert error <= tolerance


_CORPUS = ["the cat sat on a mat, and then The dogs ran under the bridge. query: a dog"] * 2
_FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


def tiny_tokenizer(model_type):
    """Of the class that Transformers has for that type."""
    if model_type in ("bert", "distilbert", "mpnet"):
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        special = [*_FAIRSEQ, "[UNK]", "<mask>"] if model_type == "mpnet" else special
        name = {"bert": "Bert", "distilbert": "DistilBert", "mpnet": "MPNet"}[model_type]
        vocabulary = {word: i for i, word in enumerate([*special, *WORDS.split()])}
        return getattr(transformers, f"{name}Tokenizer")(vocabulary)
    if model_type == "roberta":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(_CORPUS, special_tokens=[*_FAIRSEQ, "<mask>"])
        model = json.loads(trained.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    pieces = [f"▁{word}" for word in WORDS.split()] + sorted({*"▁<>/", *_CORPUS[0]} - {" "})
    scored = [*((x, 0.0) for x in _FAIRSEQ), *((x, -1.0) for x in pieces), ("<mask>", 0.0)]
    if model_type == "camembert":
        return transformers.CamembertTokenizer(vocab=scored, additional_special_tokens=[])
    return transformers.XLMRobertaTokenizer(scored)


def save_relative(folder, model_type, labels=None, **settings):
    """BERT or a relative, with 24 rows of positions. With `labels`, it is a classifier."""
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer(model_type)
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3)
    sizes |= dict(vocab_size=len(tokenizer), max_position_embeddings=24)
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 24
    if labels:
        sizes["id2label"] = dict(enumerate(labels))
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    shaken(kind.from_config(config)).save_pretrained(folder)
    # The positions of fairseq's models start at 2.
    unused = 0 if model_type in ("bert", "distilbert") else 2
    tokenizer.model_max_length = config.max_position_embeddings - unused
    tokenizer.save_pretrained(folder)
    return folder
