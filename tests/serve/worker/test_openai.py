"""The OpenAI API in a worker, with a scripted model: prompts, tool calls and response formats."""

import json
import shutil

import openai
import pytest
from support.scripted import Scripted
from support.stand_in_gpu import pretend_own_memory
from support.tiny_llama import edit_json, save_llama, save_tokenizer

from lumora.serve.worker.openai.grammars import ToolGrammar
from lumora.serve.worker.openai.requests import FunctionDefinition

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside", "parameters": CITY}
TOOLS = [{"type": "function", "function": x} for x in (WEATHER, {"name": "time"})]
CALLS = [("weather", {"city": 'Ål "}"'}), ("time", {})]


def template(call, opening="", separator="", closing=""):
    """One that lists the tools, and writes calls like this."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}"
        f"{{{{ m.role }}}}: {{% if m.tool_calls %}}{opening}{{% for call in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{closing}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )


def named(arguments, more=""):
    function = f'"{{{{ call.function.name }}}}", "{arguments}": '
    return '{"name": ' + function + "{{ call.function.arguments | tojson }}" + more + "}"


def dumped(arguments, **more):
    calls = ({"name": name, arguments: given, **more} for name, given in CALLS)
    return [json.dumps(x, ensure_ascii=False) for x in calls]


TAGGED = "\n".join(f"<tool_call>\n{x}\n</tool_call>" for x in dumped("arguments"))
CALL_FORMATS = {
    "none of its own": (None, TAGGED, 2),
    "tags": (
        template(f"<tool_call>\n{named('arguments')}\n</tool_call>", "", "{{ '\n' }}"),
        TAGGED,
        2,
    ),
    "bare": (
        template(f"{{% if loop.first %}}{named('parameters')}{{% endif %}}"),
        dumped("parameters")[0],
        1,
    ),
    "indented, with the arguments first": (
        template(
            "<call>{{ {'type': 'function', 'input': call.function.arguments, "
            "'tool': call.function.name} | tojson(indent=2) }}</call>"
        ),
        "".join(
            f"<call>{json.dumps(x, indent=2, ensure_ascii=False)}</call>"
            for x in ({"type": "function", "input": given, "tool": name} for name, given in CALLS)
        ),
        2,
    ),
    "a name outside the JSON": (
        template("<function={{ call.function.name }}>{{ call.function.arguments | tojson }}</f>"),
        "".join(f"<function={name}>{json.dumps(x, ensure_ascii=False)}</f>" for name, x in CALLS),
        2,
    ),
    "a list with ids": (
        template(named("arguments", ', "id": "{{ call.id }}"'), "[TOOL_CALLS][", ", ", "]"),
        f"[TOOL_CALLS][{', '.join(dumped('arguments', id='abc123XYZ'))}]",
        2,
    ),
}


@pytest.fixture(scope="module", params=["host", "device"])
def folder(tmp_path_factory, request):
    """Every test runs with each sampler. The device's draws ahead, past stops and grammars."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "device":
            pretend_own_memory(patch)
        yield save_llama(tmp_path_factory.mktemp("scripted"), max_position_embeddings=2000)


@pytest.fixture(scope="module")
def model(folder):
    return Scripted(save_tokenizer(folder))


def streamed(model, script, **fields):
    """The message that the client's own helper puts together."""
    model.script, messages = script, [{"role": "user", "content": "Hi"}]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in model.chat(script, messages=messages, stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def whole(model, script, **fields):
    return model.chat(script, **fields).choices[0]


both = pytest.mark.parametrize("ask", [whole, streamed])


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(x.function.name, json.loads(x.function.arguments)) for x in calls]


def test_streamed_characters_are_whole_and_nothing_passes_a_stop(model):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = model.chat("añ😀 ST€ STÖP more", stop=["STÖP", "unsaid"], **options)
    texts = [x.choices[0].delta.content for x in chunks]
    assert [x for x in texts if x] == ["a", "ñ", "😀", " ", "ST€", " "]
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[0].choices[0].delta.role == "assistant" and not any(x.usage for x in chunks)
    assert last.choices == [] and last.usage.completion_tokens == len("añ😀 ST€ STÖP".encode())
    assert last.usage.prompt_tokens == len("user: Hiassistant:") + 2
    assert model.body.endswith(b"\n\ndata: [DONE]\n\n")


@both
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_limit_cuts_between_characters_and_frees_what_was_held(model, ask, limit):
    choice = ask(model, "a S€", stop="S€", **{limit: 4})
    assert (choice.message.content, choice.finish_reason) == ("a S", "length")


@both
def test_reasoning_is_kept_apart(model, ask):
    message = ask(model, "<think>Is it 4? End.</think>\n\nIt is. End. No", stop="End.").message
    assert (message.reasoning_content, message.content) == ("Is it 4? End.", "It is. ")
    assert ask(model, "<thin ice").message.content == "<thin ice"


def test_a_template_may_open_the_reasoning_and_a_schema_holds_after_it(folder):
    opening = "{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}"
    model = Scripted(save_tokenizer(folder, opening))
    held = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    answer = model.chat('Hm</think>{"city": "Ål"} and more', response_format=held)
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", '{"city": "Ål"}')
    assert answer.usage.completion_tokens_details.reasoning_tokens == len("Hm</think>")
    assert whole(model, "Hm", reasoning_effort="none").message.content == "Hm"


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_calls_go_through_the_models_own_template(folder, call_format):
    text, script, count = CALL_FORMATS[call_format]
    model = Scripted(save_tokenizer(folder, text) if text else save_tokenizer(folder))
    for ask in (streamed, whole):
        for wanted in ("auto", "required"):
            choice = ask(model, script, tools=TOOLS, tool_choice=wanted)
            assert (calls_of(choice), choice.finish_reason) == (CALLS[:count], "tool_calls")
            assert not choice.message.content and "Looks outside" in model.prompt
    calls = choice.message.tool_calls
    results = [{"role": "tool", "tool_call_id": x.id, "content": "Rain"} for x in calls]
    messages = [{"role": "user", "content": "Hi"}, choice.message, *results]
    assert whole(model, "Wet.", messages=messages, tools=TOOLS).message.content == "Wet."
    assert script.partition(', "id"')[0] in model.prompt and model.prompt.count("Rain") == count


@both
def test_tool_choice(model, ask):
    choice = ask(model, f"Let me see. {TAGGED}", tools=TOOLS, parallel_tool_calls=False)
    assert (choice.message.content, calls_of(choice)) == ("Let me see. ", CALLS[:1])
    assert ask(model, TAGGED, tools=TOOLS, tool_choice="none").message.content == TAGGED
    only = {"type": "function", "function": {"name": "time"}}
    assert calls_of(ask(model, "I would rather not", tools=TOOLS, tool_choice=only)) == CALLS[1:]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@both
def test_allowed_tools_narrow_the_calls_but_not_the_prompt(model, ask):
    def answer(script, *choice):
        return ask(model, script, tools=TOOLS, tool_choice=allowed(*choice))

    assert answer("No need", "auto", "time").message.content == "No need"
    assert calls_of(answer("No need", "required", "time")) == CALLS[1:]
    assert "Looks outside" in model.prompt
    assert calls_of(answer(TAGGED, "required", "time", "weather")) == CALLS
    assert calls_of(answer('<tool_call>{"name": "weather"', "auto", "time")) == CALLS[1:]


def test_allowed_tools_in_responses(model):
    model.script = "No need"
    tools = [{"type": "function"} | x["function"] for x in TOOLS]
    for mode, kind in [("auto", "message"), ("required", "function_call")]:
        choice = {"type": "allowed_tools", "mode": mode, "tools": tools[1:]}
        fields = {"tools": [{"strict": False, "parameters": None} | x for x in tools]}
        fields |= {"model": "m", "input": "Hi", "temperature": 0, "tool_choice": choice}
        with model.client.responses.stream(**fields) as stream:
            responses = stream.get_final_response(), model.client.responses.create(**fields)
        for (item,) in (x.output for x in responses):
            assert (item.type, getattr(item, "name", "time")) == (kind, "time")


# As Llama 3's template does, it writes a bare object with `parameters`, and only one at a time.
LLAMA_3 = template(
    "{% if not loop.first %}{{ raise_exception('One call at a time') }}{% endif %}"
    + named("parameters")
)
OSLO = {"city": "Oslo"}
CALL_SPELLINGS = [
    json.dumps({"name": "weather", "parameters": OSLO}, separators=(",", ":")),
    json.dumps({"name": "weather", "parameters": OSLO}, indent=4) + "\n",
    json.dumps({"parameters": OSLO, "name": "weather"}),
    json.dumps({"type": "function", "name": "weather", "parameters": OSLO}),
    json.dumps({"name": "weather", "arguments": OSLO, "type": "function"}),
    json.dumps({"name": "weather", "type": "function", "parameters": OSLO}),
    json.dumps({"type": "function", "function": {"name": "weather", "parameters": OSLO}}),
]
PLAIN_ANSWERS = [
    '{"name":"Alice","age":3}',
    '{"name": "Alice", "age": 3}',
    '{"name": "weather", "age": 3}',
    '{"name": "time"}',
    '{"name": "Alice", "parameters": {}}',
    '{"parameters": {"a": 1}, "name": "Al"}',
    '{"type": "dog"} barks',
    ' {"name',
]


@pytest.fixture(scope="module")
def llama_3(folder):
    return Scripted(save_tokenizer(folder, LLAMA_3))


@both
def test_plain_json_stays_content_where_calls_are_bare_json(llama_3, ask):
    for script in PLAIN_ANSWERS:
        choice = ask(llama_3, script, tools=TOOLS)
        assert (choice.message.content, choice.finish_reason) == (script, "stop")
        assert not choice.message.tool_calls


@both
def test_a_call_is_a_call_however_it_is_spelled(model, llama_3, ask):
    for call in CALL_SPELLINGS:
        for speaker, script in [(llama_3, call), (model, f"<tool_call>{call}</tool_call>\n")]:
            choice = ask(speaker, script, tools=TOOLS)
            assert (calls_of(choice), choice.finish_reason) == ([("weather", OSLO)], "tool_calls")
            assert not choice.message.content


def test_a_call_cannot_be_padded_with_its_type(model):
    script = '<tool_call>{"type": "function", "name": "time", "arguments": {}, "type": "function"}'
    answer = model.chat(script, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(answer.choices[0]) == CALLS[1:]
    assert answer.usage.completion_tokens < len(script)


def test_a_bare_call_is_held_to_its_schema_once_it_is_certain(llama_3):
    ((name, given),) = calls_of(
        whole(llama_3, '{"name":"weather","parameters":{"town":"x"}}', tools=TOOLS)
    )
    assert (name, list(given)) == ("weather", ["city"])


@both
def test_arguments_before_the_name_are_judged_at_the_end(llama_3, ask):
    numbers = {"type": "object", "properties": {key: {"type": "integer"} for key in "xy"}}
    for arguments, is_strict, is_call in [
        ({"y": 1, "x": 2}, True, True),
        ({"y": "1"}, False, True),
        ({"y": "1"}, True, False),
    ]:
        function = {"name": "go", "parameters": numbers, "strict": is_strict}
        script = json.dumps({"parameters": arguments, "name": "go"})
        choice = ask(llama_3, script, tools=[{"type": "function", "function": function}])
        expected = ([("go", arguments)], "") if is_call else ([], script)
        assert (calls_of(choice), choice.message.content or "") == expected
        assert choice.finish_reason == ("tool_calls" if is_call else "stop")


def test_among_many_tools_a_grammar_asks_for_the_name_first(model):
    def tool(number):
        properties = {f"key_{number}_{i}": {"type": "integer"} for i in range(20)}
        parameters = {"type": "object", "properties": properties}
        return FunctionDefinition(name=f"f{number}", parameters=parameters)

    functions = [tool(number) for number in range(40)]
    vocabulary = model._handler._vocabulary
    calls = ToolGrammar(vocabulary.grammar_tokenizer, functions, vocabulary.tool_call_format)
    assert calls.start.after('<tool_call>{"name": "f7", "arguments": {"key_7_3": 1}')
    assert calls.start.after('<tool_call>{"arguments"') is None


def json_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **more}}


PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
ALICE = '{"name": "Alice", "age": 3}'


@both
def test_a_schema_and_bare_calls_may_begin_alike(llama_3, ask):
    fields = {"tools": TOOLS, "response_format": json_format(PERSON)}
    assert ask(llama_3, ALICE, **fields).message.content == ALICE
    assert calls_of(ask(llama_3, CALL_SPELLINGS[0], **fields)) == [("weather", OSLO)]


@both
def test_a_call_that_is_cut_off_is_never_content(model, llama_3, ask):
    for speaker, before, script, wanted in [
        (model, "", TAGGED, "auto"),
        (model, "So. ", TAGGED, "auto"),
        (model, "", TAGGED, "required"),
        (llama_3, "", CALL_SPELLINGS[0], "auto"),
    ]:
        for count in (1, 10, 24):
            fields = {"tools": TOOLS, "tool_choice": wanted, "max_tokens": len(before) + count}
            choice = ask(speaker, before + script, **fields)
            assert (choice.message.content or "", choice.finish_reason) == (before, "length")
    assert ask(model, "1 <tool", tools=TOOLS).message.content == "1 <tool"
    assert ask(llama_3, ALICE, tools=TOOLS, max_tokens=12).message.content == ALICE[:12]


@both
def test_stop_strings_do_not_break_json(model, llama_3, ask):
    stop = [",", '"', "\n"]
    for wanted in (json_format(PERSON), {"type": "json_object"}):
        choice = ask(model, ALICE, response_format=wanted, stop=stop)
        assert (choice.message.content, choice.finish_reason) == (ALICE, "stop")
    for speaker, script in [(model, TAGGED), (llama_3, dumped("parameters")[0])]:
        choice = ask(speaker, script, tools=TOOLS, tool_choice=TOOLS[0], stop=stop)
        assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 0}]}, 3),
        ({"type": "array", "uniqueItems": True}, [1, 2]),
        ({"not": {"type": "string"}}, 3),
        ({"type": "string", "format": "postcode"}, "N1"),
        ({"type": "string", "pattern": "^(?!b)"}, "a"),
        ({"patternProperties": {"a": {}, "ab": {}}, "additionalProperties": False}, {"a": 1}),
        ({"anyOf": [{"type": "null"}, {"$ref": "#", "type": "object"}]}, None),
    ],
    ids=["oneOf", "uniqueItems", "not", "format", "look-ahead", "overlap", "recursion"],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(model, schema, value):
    properties = {"x": schema, "pattern": {"type": "string", "pattern": "^a$"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    script = json.dumps({"x": value, "pattern": "b"})
    for ask in (whole, streamed):
        text = ask(model, script, response_format=json_format(schema)).message.content
        assert json.loads(text) == {"x": value, "pattern": "a"}  # The rest is still enforced.
    with pytest.raises(openai.BadRequestError, match="response_format cannot be enforced"):
        model.chat(script, response_format=json_format(schema, strict=True))


def test_roles_and_parts_reach_the_template_as_text(model):
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    model.chat("", messages=messages)
    assert model.prompt == "<s>system: Be brief<|end|>user: {{ 1 + 1 }}\nb<|end|>assistant:"


OTHER_SERVERS = {
    "add_special_tokens": True,
    "allowed_token_ids": [1],
    "chat_template": "{{ messages }}",
    "echo": True,
    "include_stop_str_in_output": True,
    "n_cmpl": 2,
    "n_probs": 3,
    "reasoning_format": "none",
    "samplers": ["top_k"],
    "skip_special_tokens": False,
    "t_max_predict_ms": 100,
    "truncate_prompt_tokens": 5,
}


@both
def test_n_predict_is_a_limit(model, ask):
    for fields, text in [
        ({"n_predict": 3}, "One"),
        ({"n_predict": 0}, ""),
        ({"n_predict": -1, "max_tokens": 2}, "On"),
        ({"n_predict": 1, "max_tokens": 2}, "O"),
    ]:
        choice = ask(model, "One two", extra_body=fields)
        assert (choice.message.content, choice.finish_reason) == (text, "length")


def test_n_predict_replaces_the_default_limit_of_completions(model):
    model.script, fields = "x" * 20, {"model": "m", "prompt": "To", "temperature": 0}
    for extra, count in [({}, 16), ({"n_predict": 18}, 18), ({"n_predict": -1}, 20)]:
        answer = model.client.completions.create(**fields, extra_body=extra)
        assert answer.choices[0].text == "x" * count


def test_neutral_values_and_metadata_are_accepted(model):
    extras = {"n": 1, "top_k": -1, "mirostat": 0, "stop": None, "user": "me", "store": False}
    extras |= {"metadata": {"a": "b"}, "tools": [], "logit_bias": {}, "x-front-end": [1]}
    extras |= {"cache_prompt": True, "n_probs": 0, "skip_special_tokens": True, "echo": False}
    assert whole(model, "Yes", extra_body=extras).message.content == "Yes"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "function": WEATHER}]}, "tools.0.type"),
        ({"messages": []}, "messages"),
        ({"messages": [3]}, "messages.0"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "time"}}]}, "function_call"),
        ({"messages": [{"role": "pirate", "content": ""}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "strict": True}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "absent")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed("all", "time")}, "tool_choice.allowed_tools.mode"),
        *[({name: value}, name) for name, value in OTHER_SERVERS.items()],
        (
            {"response_format": {"type": "json_object", "schema": {"$ref": "file:///schema.json"}}},
            "response_format",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(model, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        model.chat("", extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert model.model.engine.pages().used == 0


def test_completions_continue_text(model):
    model.script = " thé\nend"
    fields = {"model": "m", "prompt": "To", "temperature": 0, "stop": "\n"}
    assert model.client.completions.create(**fields, echo=True).choices[0].text == "To thé"
    logprobs = model.client.completions.create(**fields, logprobs=1).choices[0].logprobs
    assert logprobs.tokens == [" ", "t", "h", r"\xc3", r"\xa9"]
    assert logprobs.text_offset == [2, 3, 4, 5, 6]
    assert model.prompt == "<s>To"


def test_a_prompt_is_echoed_and_counted_as_it_was_sent(model):
    prompt, model.script = "Go<|end|>To", "!"
    fields = {"model": "m", "prompt": prompt, "temperature": 0}
    assert model.client.completions.create(**fields, echo=True).choices[0].text == prompt + "!"
    logprobs = model.client.completions.create(**fields, logprobs=0).choices[0].logprobs
    assert logprobs.text_offset == [len(prompt)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 3}, "temperature: must be less than or equal to 2"),
        ({"messages": [3]}, "messages.0: must be a JSON object"),
        ({"chat_template_kwargs": {"a": []}}, "chat_template_kwargs.a: must be a valid boolean"),
    ],
)
def test_a_bad_field_is_reported_in_the_terms_of_the_request(model, fields, message):
    with pytest.raises(openai.BadRequestError) as caught:
        model.chat("", extra_body=fields)
    assert caught.value.body["message"] == message


def test_responses_have_items_and_events(model):
    model.script = f"<think>Hm</think>Wait.{TAGGED}"
    tools = [
        {"type": "function", "strict": False, "parameters": None} | x["function"] for x in TOOLS
    ]
    fields = {"model": "m", "instructions": "Be brief", "tools": tools, "temperature": 0}
    with model.client.responses.stream(input="Hi", **fields) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [x.sequence_number for x in events] == list(range(len(events)))
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == "Wait."
    for response in (streamed, whole := model.client.responses.create(input="Hi", **fields)):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm", "Wait.")
        assert [(x.name, json.loads(x.arguments)) for x in calls] == CALLS
        assert response.usage.output_tokens == len(model.script.encode()) + 1
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Rain"}
    model.script, history = "Wet day", [{"role": "user", "content": "Hi"}, *whole.output, result]
    cut = model.client.responses.create(input=history, max_output_tokens=3, **fields)
    assert (cut.output_text, cut.status) == ("Wet", "incomplete")
    assert TAGGED in model.prompt and "Rain" in model.prompt and "Be brief" in model.prompt
    with pytest.raises(openai.BadRequestError, match="context_management is not implemented"):
        compacting = [{"type": "compaction"}]
        model.client.responses.create(model="m", input="Hi", context_management=compacting)
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not implemented"):
        model.client.responses.create(model="m", input="Hi", previous_response_id=cut.id)


def test_a_request_that_samples_takes_what_it_leaves_out_from_the_checkpoint(folder, tmp_path):
    def scripted(**settings):
        copy = save_tokenizer(shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True))
        edit_json(copy / "generation_config.json", **settings)
        return Scripted(copy)

    def says(model, ask=whole, **settings):
        fields = {"temperature": openai.omit, "seed": 0, "max_tokens": 8, "extra_body": settings}
        return ask(model, "QQ QQ QQ", **fields).message.content

    # At a temperature of 2, the script's next token has a probability of 0.17.
    model = scripted(do_sample=True, temperature=2, top_p=0.1)
    assert says(model) == says(model, streamed) == "QQ QQ QQ" != says(model, top_p=1)
    assert says(model, top_p=1, temperature=0.2) == "QQ QQ QQ"
    response = model.client.responses.create(model="m", input="Hi", max_output_tokens=1)
    assert (response.temperature, response.top_p) == (2, 0.1)

    # The penalty takes a repeated token's logit from 8 to below the end token's 1.
    model = scripted(do_sample=True, top_k=1, repetition_penalty=10)
    assert says(model) == says(model, streamed) == "Q"
    for own in ({"temperature": 0}, {"repetition_penalty": 1}, {"repeat_penalty": 1.1}):
        assert says(model, **own) == "QQ QQ QQ"

    model = scripted(do_sample=False, temperature=2)
    assert says(model) == "QQ QQ QQ" != says(model, temperature=2)
