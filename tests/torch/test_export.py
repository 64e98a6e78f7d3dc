import io
import json
import pickle
import zipfile
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import lumora as lm
from lumora.cli import main
from lumora.formats.archive import Port

Pair = namedtuple("Pair", ["left", "right"])


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout())


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), wanted.numpy(), atol=1e-5)


@pytest.fixture
def again(tmp_path):
    def run(source, *args, device="reference", **kwargs):
        lm.export(source, tmp_path / "m.lumora", *args, **kwargs)
        return lm.load(tmp_path / "m.lumora", device=device)

    return run


@pytest.fixture
def command(tmp_path, capsys):
    """Exports a `.pt2` file's bytes, and gives the status and what went to standard error."""

    def run(content, *options):
        (tmp_path / "m.pt2").write_bytes(content)
        capsys.readouterr()
        source, target = str(tmp_path / "m.pt2"), str(tmp_path / "m.lumora")
        return main(["export", source, "-o", target, *options]), capsys.readouterr().err

    return run


def saved(program):
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def exported():
    model = perceptron().eval()
    program = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    return model, saved(program)


def test_a_module_is_exported_as_in_evaluation_and_left_as_it_was(again):
    model = perceptron()
    loaded = again(model, torch.randn(1, 4), batch="rows")
    assert model.training
    assert (loaded.batch, loaded.dims["rows"].max) == ("rows", 64)
    assert loaded.inputs == {"input": Port(lm.float32, ("rows", 4))}
    for x in (torch.randn(1, 4), torch.randn(64, 4)):
        close(loaded(x), model.eval()(x))


def test_a_pt2_file_gets_a_batch_from_the_bare_option(command, exported, tmp_path):
    status, said = command(exported[1], "--batch", "--dim", "batch=8")
    assert (status, said.splitlines()[0]) == (0, "input input: float32[batch, 4]")
    loaded = lm.load(tmp_path / "m.lumora")
    assert (loaded.batch, loaded.dims["batch"].max) == ("batch", 8)
    close(loaded(x := torch.randn(5, 4)), exported[0](x))


def test_an_unbounded_size_is_named_with_the_remedy(command, exported):
    status, said = command(exported[1])
    assert status == 1
    assert "--dim input:0=128" in said


class Guarded(nn.Module):
    def forward(self, x, pair, scale, *, offset):
        y = x * scale if x.shape[0] % 3 == 0 else x
        return {"y": y + offset, "sums": [pair.left + pair.right[1:]]}


@pytest.mark.parametrize("through_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nesting_settings_and_guards_are_kept(again, command, tmp_path, through_file):
    def call(rows, left, right):
        return torch.randn(rows), Pair(torch.randn(left), torch.randn(right)), 2.0

    length, more = Dim("length", max=9), {"offset": torch.tensor(1.0)}
    shapes = {"x": {0: Dim.DYNAMIC}, "pair": Pair({0: length}, {0: length + 1})}
    shapes |= {"scale": None, "offset": None}
    program = torch.export.export(Guarded(), call(6, 3, 4), more, dynamic_shapes=shapes)
    if through_file:
        if Pair not in torch.utils._pytree.SUPPORTED_SERIALIZED_TYPES:
            torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
        assert "[wrote" in command(saved(program), "--dim", "x:0=12")[1]
        loaded = lm.load(tmp_path / "m.lumora", device="reference")
    else:
        loaded = again(program, dims={"x:0": 12})
    assert list(loaded.inputs) == ["x", "pair.left", "pair.right", "offset"]
    found, wanted = (f(*args, **more) for args in [call(9, 7, 8)] for f in (loaded, Guarded()))
    close(found["y"], wanted["y"])
    close(found["sums"][0], wanted["sums"][0])
    for sizes in ((7, 3, 4), (6, 3, 5)):
        with pytest.raises(lm.LumoraError, match="the program needs"):
            loaded(*call(*sizes), **more)
    with pytest.raises(lm.LumoraError, match=r"scale was exported as 2\.0"):
        loaded(*call(6, 3, 4)[:2], 3.0, **more)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        torch._assert_async((ids != 3).all(), "3 is not allowed")
        return self.head(self.table(ids)) * self.calls


def test_buffers_last_tied_weights_are_stored_once_and_assertions_hold(again, tmp_path):
    model, ids = Counting(), torch.tensor([1, 4])
    loaded = again(model, ids=ids, device="cpu")
    assert (tmp_path / "m.lumora").read_bytes().count(model.table.weight.numpy().tobytes()) == 1
    for _ in range(2):
        close(loaded(ids), model(ids))
    with pytest.raises(IndexError):
        loaded(torch.tensor([1, 3]))


def test_an_assertion_over_all_rows_leaves_them_a_batch(again):
    loaded = again(Lambda(lambda x: nn.functional.one_hot(x, 3)), torch.tensor([0]), batch="rows")
    close(loaded(torch.tensor([2, 0])), torch.tensor([[0, 0, 1], [1, 0, 0]]))
    with pytest.raises(IndexError):
        loaded(torch.tensor([2, 3]))


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda x: x + torch.rand_like(x), {"batch": "rows"}, "random numbers depend on its place"),
        (lambda x: x.add_(1), {}, "writes to its input 'x'"),
        (lambda x: x.igamma(x), {}, r"cannot export \w+\.igamma"),
        (lambda x: x if x.sum() > 0 else -x, {}, "PyTorch cannot export"),
        (lambda x: x.softmax(0), {"batch": "rows"}, r"runs across them \(test_export.py:\d+\)"),
        (lambda x: x.roll(1, 0), {"batch": "rows"}, r"cannot be batched .*\(test_export.py:\d+\)"),
        (lambda x: x, {"dims": {"x:2": 8}}, "'x:2' is not INPUT:AXIS"),
    ],
)
def test_what_cannot_be_exported_is_named(again, function, settings, message):
    with pytest.raises(lm.LumoraError, match=message):
        again(Lambda(function), torch.randn(3, 4), **settings)


def changed(content, change, compression=zipfile.ZIP_STORED):
    """`change` may alter a dictionary of the members, in which JSON is parsed."""
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        members = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    members = {k: json.loads(x) if k.endswith(".json") else x for k, x in members.items()}
    change(members)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as target:
        for name, x in members.items():
            target.writestr(f"m/{name}", x if isinstance(x, bytes) else json.dumps(x))
    return buffer.getvalue()


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


CODE = "open('touched', 'w')"


def graph(members):
    return members["models/model.json"]["graph_module"]["graph"]


def pickled_weight(members):
    weight = members["data/weights/model_weights_config.json"]["config"]["0.weight"]
    weight["use_pickle"] = True
    members[f"data/weights/{weight['path_name']}"] = pickle.dumps(Touch())


def code_as_size(members):
    graph(members)["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = CODE


def short_weight(members):
    weight = members["data/weights/model_weights_config.json"]["config"]["0.weight"]
    members[f"data/weights/{weight['path_name']}"] = bytes(8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (pickled_weight, "as a pickle"),
        (code_as_size, "is not integer arithmetic"),
        (short_weight, "is damaged"),
        (lambda m: m["models/model.json"].update(guards_code=[CODE]), "is not integer arithmetic"),
        (lambda m: graph(m)["nodes"][0].update(target="torch.load"), "cannot export torch.load"),
        (lambda m: m.pop("models/model.json"), "holds no exported program"),
        (lambda m: m.update({"data/sample_inputs/model.pt": pickle.dumps(Touch())}), "[wrote"),
    ],
)
def test_a_pt2_file_is_data(command, exported, change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in command(changed(exported[1], change), "--batch")[1].splitlines()[-1]
    assert not (tmp_path / "touched").exists()


def test_a_cut_or_compressed_pt2_file_is_refused(command, exported):
    assert "cut short" in command(exported[1][:-100], "--batch")[1]
    packed = changed(exported[1], lambda members: None, zipfile.ZIP_DEFLATED)
    assert "has been compressed" in command(packed, "--batch")[1]


@pytest.mark.slow
def test_a_transformer_keeps_two_sizes_open_through_a_pt2_file(command, tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    model = BertModel(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()

    def inputs(*shape):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[0, -1] = 0
        return {"input_ids": torch.randint(50, shape), "attention_mask": mask}

    shapes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in inputs(2, 5)}
    program = torch.export.export(model, (), inputs(2, 5), dynamic_shapes=shapes)
    assert "[wrote" in command(saved(program), "--batch", "--dim", "input_ids:1=32")[1]
    loaded = lm.load(tmp_path / "m.lumora")
    for given in (inputs(1, 3), inputs(4, 32)):
        close(loaded(**given)["last_hidden_state"], model(**given).last_hidden_state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "Llama", "ViT"])
def test_the_rows_of_a_transformer_are_independent_in_each_bucket(again, name):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"vocab_size": 50, "image_size": 8, "patch_size": 4, "use_cache": False}
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=1, **sizes)
    model = getattr(transformers, f"{name}Model")(config).eval()
    given = {"input_ids": torch.randint(50, (3, 5)), "attention_mask": torch.ones(3, 5).tril(2)}
    given = {"pixel_values": torch.randn(3, 3, 8, 8)} if name == "ViT" else given
    loaded = again(model, batch="rows", **given)
    assert (loaded.batch, loaded.dims["rows"].buckets) == ("rows", (1, 16))
    close(loaded(**given)["last_hidden_state"], model(**given).last_hidden_state.detach())
