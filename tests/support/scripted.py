"""A worker's language model that says what a test tells it to, behind the `openai` client."""

import json

import httpx2
import numpy as np
import openai

from lumora.errors import LumoraError
from lumora.models import load
from lumora.models.engine.steps import Draw
from lumora.serve.errors import ApiError
from lumora.serve.protocol import WorkerMessage
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.generation import GenerationHandler


class Scripted:
    """It prefers the tokens of `script`, then an end token. `prompt` is what it was last shown."""

    def __init__(self, folder):
        self.model = load(folder, device="reference")
        self.model.engine._steps.last = self._step
        self.model.engine._steps.generate = lambda *_: self._generate
        self._handler, self.script = GenerationHandler(self.model, "m", speculate=False), ""
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer), trust_env=False)
        self.client = openai.OpenAI(
            base_url="http://localhost/v1",
            api_key="none",
            http_client=http,
            max_retries=0,
            _strict_response_validation=True,
        )

    def chat(self, script, content="Hi", **fields):
        self.script = script
        fields = {"messages": [{"role": "user", "content": content}], "temperature": 0} | fields
        return self.client.chat.completions.create(model="m", **fields)

    def _generate(self, requests, windows):
        """Stands for the decode loop of a device with its own memory."""
        ((_, first, slots, settings, stops_at_end),), drawn = requests, []
        for position in range(first, len(slots)):
            draws = [Draw(settings, position)]
            drawn += self.model.engine._steps.draw(self._step(None, slots[: position + 1]), draws)
            if stops_at_end and drawn[-1] in self.model.eos_ids:
                break
        return [drawn]

    def _step(self, tokens, slots):
        (sequence,) = (x for x in self.model.engine._sequences if not x._is_closed)
        if self._start is None:
            self._start, decode = len(sequence), self.model.tokenizer.backend_tokenizer.decode
            self.prompt = decode(list(sequence._tokens), skip_special_tokens=False)
        said = max(len(slots) - self._start, 0)
        wanted = self.model.tokenizer.encode_rendered(self.script)[said:]
        logits = np.zeros(self.model.vocab_size, np.float32)
        logits[min(self.model.eos_ids)] = 1
        logits[wanted[:1]] = 8
        return logits[None]

    def _answer(self, request):
        messages, self._start, path = [], None, request.url.path
        fields = {"route": path.removeprefix("/v1/"), "owner": 0}
        job = WorkerRequest(WorkerMessage(fields, request.content), messages.append)
        try:
            self._handler.submit(job)
            while not (messages and messages[-1].raise_for_error().is_last):
                self._handler.step()
        except LumoraError as error:
            failure = ApiError.wrap(error)
            return httpx2.Response(failure.status, content=json.dumps(failure.body(path)))
        self.body = b"".join(x.payload for x in messages)
        return httpx2.Response(200, headers=messages[-1].fields["headers"], content=self.body)
