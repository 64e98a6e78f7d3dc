"""Pydantic models of the OpenAI API's requests.

A field that is null counts as absent, and unknown fields are ignored.
"""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, model_validator

from lumora.models import Model, SamplingSettings
from lumora.serve.errors import ApiError
from lumora.serve.worker.openai import unimplemented

MAX_CHOICES, MAX_MESSAGES, _MAX_TOOLS = 128, 10_000, 512
MAX_TEXTS = 2048  # In one request to embed, classify or rerank. OpenAI has the same limit.

PositiveInt = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
StopString = Annotated[str, Field(max_length=1000)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TextPair = Annotated[list[str], Field(min_length=2, max_length=2)]
Texts = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]


def not_implemented(name: str, remedy: str = "leave it out") -> ApiError:
    """The error for an unsupported feature. The first word of `name` is the field at fault."""
    message = f"{name} is not implemented: {remedy}"
    return ApiError(400, message, param=name.split()[0], code="unsupported_parameter")


class ApiObject(BaseModel, strict=True, allow_inf_nan=False):
    """`neutral_values` has the fields that are not implemented, and must not be ignored either."""

    neutral_values: ClassVar[unimplemented.NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_reject_unimplemented(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(cls.neutral_values.keys() & given):
            if given[name] not in cls.neutral_values[name]:
                raise not_implemented(name)
        return given


class StreamOptions(ApiObject):
    include_usage: bool = False


class GenerationRequest(ApiObject):
    """The fields that all of the routes that generate text have in common."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=-1)] = -1
    max_completion_tokens: PositiveInt | None = None
    n_predict: Annotated[int, Field(ge=-2)] = -1  # llama.cpp's. Below 0, the context is the limit.
    stop: StopString | Annotated[list[StopString], Field(max_length=32)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    ignore_eos: bool = False

    def sampling_settings(self, model: Model) -> SamplingSettings:
        """The request's settings, with the checkpoint's defaults for those that it leaves out."""
        given = self.model_dump(include={field.name for field in fields(SamplingSettings)})
        return model.sampling_settings(**given | {"top_k": 0 if self.top_k == -1 else self.top_k})

    def token_limits(self) -> list[int]:
        """An answer has no more tokens than any of these."""
        limits = self.max_completion_tokens or self.max_tokens, self.n_predict
        return [limit for limit in limits if limit >= 0]


class OutputSchema(ApiObject):
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(OutputSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: OutputSchema | None = None

    def output_schema(self) -> OutputSchema | None:
        """The schema that the answer must match. The Responses API gives it without nesting."""
        has_schema = self.json_schema or "schema_" in self.model_fields_set
        if self.type == "json_schema" and not has_schema:
            raise ApiError(400, "response_format needs its json_schema", param="response_format")
        return None if self.type == "text" else self.json_schema or self


class FunctionDefinition(ApiObject):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class ToolDefinition(ApiObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class AllowedToolSet(ApiObject):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ToolDefinition], Field(max_length=_MAX_TOOLS)]


class AllowedTools(ApiObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolSet


class CalledFunction(ApiObject):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(ApiObject):
    id: str = ""
    function: CalledFunction


class ImageUrl(ApiObject):
    url: str


class ContentPart(ApiObject):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None


class ChatMessage(ApiObject):
    neutral_values = unimplemented.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str = ""


class ChatRequest(GenerationRequest):
    neutral_values = unimplemented.CHAT

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[list[ToolDefinition], Field(max_length=_MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolDefinition | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return mode not in ("auto", "none")

    @property
    def allows_one_call(self) -> bool:
        return isinstance(self.tool_choice, ToolDefinition) or not self.parallel_tool_calls

    def callable_functions(self) -> list[FunctionDefinition]:
        """The functions that `tool_choice` lets the model call."""
        functions, choice = {t.function.name: t.function for t in self.tools}, self.tool_choice
        if len(functions) < len(self.tools):
            raise ApiError(400, "two tools have the same name", param="tools")
        allowed = set() if choice == "none" else set(functions)
        if isinstance(choice, ToolDefinition | AllowedTools):
            tools = [choice] if isinstance(choice, ToolDefinition) else choice.allowed_tools.tools
            allowed = {tool.function.name for tool in tools}
        if unknown := allowed - functions.keys():
            message = f"tool_choice names {min(unknown)}, which is not among the tools"
            raise ApiError(400, message, param="tool_choice")
        if self.must_call and not allowed:
            raise ApiError(400, "tool_choice requires a call, but allows no tool", "tool_choice")
        return [function for name, function in functions.items() if name in allowed]


class CompletionRequest(GenerationRequest):
    neutral_values = unimplemented.COMPLETION

    prompt: Texts
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat()

    def token_limits(self) -> list[int]:
        is_given = self.model_fields_set & {"max_tokens", "max_completion_tokens", "n_predict"}
        return super().token_limits() if is_given else [16]  # OpenAI's default for this route.


class TruncatingRequest(ApiObject):
    """The fields that control the truncation of a text that is over an encoder's limit."""

    # The second name is Jina's and Voyage's.
    truncate: bool = Field(default=False, validation_alias=AliasChoices("truncate", "truncation"))
    # These two are vLLM's. -1 stands for the model's own limit.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class EmbeddingRequest(TruncatingRequest):
    neutral_values = unimplemented.EMBEDDINGS

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    prompt: Annotated[str, Field(max_length=10_000)] | None = None


class ClassifyRequest(TruncatingRequest):
    neutral_values = unimplemented.CLASSIFY

    input: str | Annotated[list[str | TextPair], Field(fail_fast=True)]
    use_activation: bool = True


class TextDocument(ApiObject):
    neutral_values = unimplemented.DOCUMENT

    text: str


class RerankRequest(TruncatingRequest):
    neutral_values = unimplemented.RERANK

    query: str | TextDocument
    documents: Annotated[
        list[str | TextDocument], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    ]
    top_n: Annotated[int, Field(ge=0)] = 0  # As in vLLM, 0 stands for all.
    return_documents: bool = False
    use_activation: bool = True


def as_batch(texts: Any, field: str, limit: int) -> list[str | list[int]]:
    """Normalise one text or several to a list. Each text is a string or a list of token ids."""
    batch = [texts] if isinstance(texts, str) or (texts and type(texts[0]) is int) else texts
    if not 0 < len(batch) <= limit:
        raise ApiError(400, f"{field} must hold 1 to {limit} texts", param=field)
    return batch
