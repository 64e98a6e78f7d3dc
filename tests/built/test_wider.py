"""Programs that other tests hold the compiler to, and a language model, through a built folder."""

import numpy as np
import pytest
from support import kernels, plans, tiny_llama
from support.random_graphs import RandomProgram

import lumora as lm

pytestmark = pytest.mark.slow


@pytest.fixture
def built(tmp_path):
    def run(compiled, *args, **options):
        lm.export(compiled, tmp_path / "f.lumora", *args)
        lm.built.build(tmp_path / "f.lumora", tmp_path / "f", threads=2, **options)
        return lm.built.load(tmp_path / "f", threads=2)

    return run


@pytest.mark.parametrize("program", plans.PROGRAMS)
def test_plans_with_waits_and_nested_loops(built, program):
    model = built(plans.compiled(program, 2), np.zeros((50, plans.WIDTH), np.float32))
    for rows in (50, plans.ROWS, 7):
        plans.check(model, program, rows, seed=rows)


@pytest.mark.parametrize("processor", ["x86-64", "native"])
@pytest.mark.parametrize("case", kernels.ALL)
def test_weights_are_packed_for_the_named_processor(built, case, processor):
    function, arguments, expected = case()
    compiled = lm.compile(lambda *arguments: function(*arguments))
    found = built(compiled, *arguments, processor=processor)(*arguments)
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(found, expected)
    else:
        assert np.linalg.norm(found - expected) <= 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(built, seed):
    program = RandomProgram(seed)
    results = built(lm.compile(program), program.inputs)(program.inputs)
    for number, (result, expected) in enumerate(zip(results, program.expected, strict=True)):
        expected.assert_matches(result, f"result {number}")


def test_a_language_model_gives_its_logits(built, tmp_path):
    source = tiny_llama.save_llama(tmp_path / "llama")
    model, ids = built(lm.models.load(source)), tiny_llama.random_ids(9)
    assert tiny_llama.relative_error(model(ids), tiny_llama.reference_logits(source, ids)) < 1e-5
    assert (model.folder / "files/tokenizer.json").is_file()
