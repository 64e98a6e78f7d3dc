"""Turns a chat or completion request into token ids, with the grammars that its answers follow."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from tokenizers import decoders

from lumora.models import Model
from lumora.serve.errors import ApiError
from lumora.serve.worker.openai import requests
from lumora.serve.worker.openai.conversation import template_inputs
from lumora.serve.worker.openai.grammars import GrammarState, ToolGrammar, schema_grammar
from lumora.serve.worker.openai.output_parser import END_THINK, THINK
from lumora.serve.worker.openai.requests import ChatRequest, CompletionRequest
from lumora.serve.worker.openai.tool_formats import ToolCallFormat, detect_format

# No text has tokens this long on average, so a longer prompt is rejected without tokenising it.
_MAX_CHARACTERS_PER_TOKEN = 32
# What T5's Metaspace decoder does, in the form from which llguidance can tell a token's bytes.
_SPACES = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
_SENTENCEPIECE_DECODER = {"type": "Sequence", "decoders": [_SPACES, {"type": "ByteFallback"}]}


class ModelVocabulary:
    """What the API needs to know about a model's tokens. Each part is computed on first use."""

    def __init__(self, model: Model) -> None:
        self.model, self._tokenizer = model, model.tokenizer.backend_tokenizer

    @cached_property
    def tool_call_format(self) -> ToolCallFormat:
        end_tokens = [self._tokenizer.id_to_token(token) for token in self.model.eos_ids]
        return detect_format(self.model.tokenizer, list(filter(None, end_tokens)))

    @cached_property
    def grammar_tokenizer(self) -> LLTokenizer:
        size = max(self.model.vocab_size, self._tokenizer.get_vocab_size())
        definition = self._tokenizer.to_str()
        if isinstance(self._tokenizer.decoder, decoders.Metaspace):
            definition = json.dumps(json.loads(definition) | {"decoder": _SENTENCEPIECE_DECODER})
        try:
            return LLTokenizer(definition, size, sorted(self.model.eos_ids) or None)
        except ValueError as error:
            feature = "logprobs or constrained output for this model"
            raise requests.not_implemented(feature, "its tokens are not runs of bytes") from error

    def decode(self, ids: list[int]) -> str:
        """Skip special tokens, except those that delimit reasoning or tool calls."""
        visible = [token for token in ids if token not in self._hidden_tokens]
        return str(self._tokenizer.decode(visible, skip_special_tokens=False))

    def logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self.grammar_tokenizer.decode_bytes([token])
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        kept = " ".join((THINK, END_THINK, self.tool_call_format.delimiters))
        added = self._tokenizer.get_added_tokens_decoder().items()
        return frozenset(i for i, token in added if token.special and token.content not in kept)


@dataclass
class PreparedPrompt:
    ids: list[int]
    top_logprobs: int | None  # None if the request wants no logprobs.
    images: list[Any] = field(default_factory=list)
    text: str = ""  # A completion's prompt as it was sent. Decoding `ids` would not restore it.
    is_chat: bool = False
    starts_in_reasoning: bool = False  # The template has already opened a <think> block.
    grammar: GrammarState | None = None  # Constrains everything after any reasoning.
    tools: ToolGrammar | None = None  # Constrains the answer from where a tool call begins.


def chat_prompt(chat: ChatRequest, vocabulary: ModelVocabulary) -> PreparedPrompt:
    model, call_format = vocabulary.model, vocabulary.tool_call_format
    if chat.top_logprobs and not chat.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    functions = chat.callable_functions()
    is_plain = model.has_encoder and not model.tokenizer.has_chat_template
    if functions and is_plain:
        raise requests.not_implemented("tools for this model", "it has no chat template")
    if functions and not (call_format.keys or call_format.infix):
        cause = "its template's tool calls are not JSON"
        raise requests.not_implemented("tools for this model", cause)
    messages, tools, images = template_inputs(chat, call_format, model.image_token_id is not None)
    variables = _reasoning_variables(chat.reasoning_effort, model.tokenizer.chat_template)
    variables |= chat.chat_template_kwargs
    if is_plain:  # Such a model was trained to answer one text, without role markers.
        text = "\n\n".join(filter(None, (message["content"] for message in messages)))
    else:
        text = model.tokenizer.render(messages, tools=tools, variables=variables)
    _check_length(len(text) // _MAX_CHARACTERS_PER_TOKEN, model, "messages", "over ")
    ids = (model.tokenizer.encode_plain if is_plain else model.tokenizer.encode_rendered)(text)
    _check_length(model.positions(ids, images=images), model, "messages")
    prompt = PreparedPrompt(ids, chat.top_logprobs if chat.logprobs else None, images, is_chat=True)
    prompt.starts_in_reasoning = not is_plain and text.rstrip().endswith(THINK)
    if functions:
        call_format = call_format._replace(separator=None) if chat.allows_one_call else call_format
        prompt.tools = ToolGrammar(vocabulary.grammar_tokenizer, functions, call_format)
    if prompt.tools and chat.must_call:
        prompt.grammar = prompt.tools.start
    elif schema := chat.response_format.output_schema():
        answer = schema_grammar(vocabulary.grammar_tokenizer, schema)
        prompt.grammar = answer | prompt.tools.start if prompt.tools else answer
    return prompt


def completion_prompts(
    params: CompletionRequest, vocabulary: ModelVocabulary
) -> list[PreparedPrompt]:
    model, prompts = vocabulary.model, []
    if params.echo and params.logprobs is not None:
        raise requests.not_implemented("echo with logprobs", "leave one of them out")
    schema = params.response_format.output_schema()
    grammar = schema_grammar(vocabulary.grammar_tokenizer, schema) if schema else None
    for given in requests.as_batch(params.prompt, "prompt", requests.MAX_CHOICES // params.n):
        if isinstance(given, str):
            _check_length(len(given) // _MAX_CHARACTERS_PER_TOKEN, model, "prompt", "over ")
        ids = model.tokenizer.encode(given) if isinstance(given, str) else given
        _check_length(len(ids), model, "prompt")
        model.positions(ids)  # This raises an error for an id outside the vocabulary.
        text = given if isinstance(given, str) else model.tokenizer.decode(ids)
        prompts.append(PreparedPrompt(ids, params.logprobs, text=text, grammar=grammar))
    return prompts


def _check_length(tokens: int, model: Model, param: str, qualifier: str = "") -> None:
    if tokens > (limit := model.max_prompt_tokens):
        remedy = "" if model.has_encoder else ", or give the server a larger --context"
        # Clients look for the first words, to know that they should shorten the conversation.
        message = (
            f"This model's maximum context length is {limit} tokens, and the prompt has "
            f"{qualifier}{tokens}: shorten it{remedy}"
        )
        raise ApiError(400, message, param=param, code="context_length_exceeded")


def _reasoning_variables(effort: str | None, template: str) -> dict[str, Any]:
    """Express `reasoning_effort` for a template, which may have levels, a switch or neither."""
    if effort is not None and "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    if effort == "none" and "enable_thinking" in template:
        return {"enable_thinking": False}
    if effort is None or effort == "medium" or (effort == "none" and THINK not in template):
        return {}
    raise requests.not_implemented(f"reasoning_effort {effort[:20]!r} for this model")
