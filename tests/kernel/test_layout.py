import torch
from support.tiny_llama import save_llama

from lumora.backends.cpu.targets import I16
from lumora.kernel.schedule import Target
from lumora.models import load
from lumora.plan.tasks import partition


def test_prompts_and_decoding_lay_out_each_matrix_alike(tmp_path):
    """Or the weights would be in memory twice. A row has as many blocks as a panel has rows."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    sizes["intermediate_size"] = 576
    model = load(
        save_llama(tmp_path, dtype=torch.bfloat16, **sizes), quantize="q8", device="reference"
    )
    prompt, decode = (
        partition(report.graph, Target(32, 16, 2, dots=(I16,))).panels
        for report in model.reports().values()
    )
    codes = [weight for weight in decode if weight.dtype == "int8"]
    assert len(codes) > 10
    assert [prompt[weight] for weight in codes] == [(0, 16, 2)] * len(codes)
    assert [decode[weight] for weight in codes] == [(0, 16, 2)] * len(codes)
