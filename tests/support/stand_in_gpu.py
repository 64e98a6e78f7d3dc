"""Lets the interpreter or the CPU stand in for a GPU, as far as the engine can tell."""

import lumora as lm


def pretend_own_memory(monkeypatch):
    real = lm.capabilities
    monkeypatch.setattr(lm, "capabilities", lambda x: real(x)._replace(has_own_memory=True))


def watch_launches(monkeypatch, model):
    """A list that gets, for each launch of the decode loop, how many tokens each sequence drew."""
    launches, generate = [], model.engine._steps.generate

    def watched(*key):
        def launch(*arguments):
            drawn = generate(*key)(*arguments)
            launches.append([*map(len, drawn)])
            return drawn

        return launch

    monkeypatch.setattr(model.engine._steps, "generate", watched)
    return launches


def pretend_tensor_cores(monkeypatch):
    real, types = lm.capabilities, frozenset([lm.bfloat16, lm.float16])
    monkeypatch.setattr(lm, "capabilities", lambda x: real(x)._replace(tensor_core_types=types))
