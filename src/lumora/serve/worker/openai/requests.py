"""The requests. A field that is null is as one that is absent, and unknown ones are let be."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from lumora.serve.refusals import RefusalError

MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS = 128, 10_000, 512

# What would change the answer and is not implemented, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "conversation", "moderation", "previous_response_id"), ()),
    **dict.fromkeys(("web_search_options", "json_schema", "guided_json", "structured_outputs"), ()),
    **dict.fromkeys(("grammar", "guided_grammar", "guided_regex", "suffix"), ("",)),
    **dict.fromkeys(("functions", "guided_choice", "stop_token_ids", "bad_words", "lora"), ([],)),
    **dict.fromkeys(("background", "continue_final_message", "use_beam_search"), (False,)),
    **dict.fromkeys(("mirostat", "min_tokens", "top_a", "dynatemp_range"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "tfs_z", "typical_p"), (1,)),
    "add_generation_prompt": (True,),
    "context_management": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "top_n_sigma": (-1, 0),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(max_length=1000)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)]


def not_implemented(name: str, remedy: str = "leave it out") -> RefusalError:
    message = f"{name} is not implemented: {remedy}"
    return RefusalError(400, message, param=name.split()[0], code="unsupported_parameter")


class Fields(BaseModel, strict=True, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: x for k, x in given.items() if x is not None} if type(given) is dict else given


class StreamOptions(Fields):
    include_usage: bool = False


class Sampling(Fields):
    """What all the routes that generate have in common."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    max_completion_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Share = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Share = 0
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: Factor = 1
    repeat_penalty: Factor = 1
    repeat_last_n: Annotated[int, Field(ge=-1)] = 64
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_ignored(cls, given: dict[str, Any]) -> Any:
        for name in sorted(_NEUTRAL.keys() & given.keys()):
            if given[name] is not None and given[name] not in _NEUTRAL[name]:
                raise not_implemented(name)
        return given


class Schema(Fields):
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Called(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Fields):
    id: str = ""
    function: Called


class Address(Fields):
    url: str


class Part(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | Address | None = None


Content = str | Annotated[list[Part], Field(fail_fast=True)]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str = ""


class Chat(Sampling):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: Format = Format()
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}


class Completion(Sampling):
    prompt: Texts
    max_tokens: Annotated[int, Field(ge=-1)] = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    response_format: Format = Format()


class Embeddings(Fields):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


def listed(texts: Any, name: str, most: int) -> list[str | list[int]]:
    """One text or several, each of them a string or token ids."""
    several = [texts] if isinstance(texts, str) or (texts and type(texts[0]) is int) else texts
    if not 0 < len(several) <= most:
        raise RefusalError(400, f"{name} must hold 1 to {most} texts", param=name)
    return several
