"""`lumora generate`: answers one prompt."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from lumora.cli import mpi, options
from lumora.cli.generation import GenerationOptions, TimedAnswer, chat_message
from lumora.cli.output import note, write_json
from lumora.cli.text import read_stdin
from lumora.errors import LumoraError


def generate(
    invocation: Context,
    name: options.ModelName,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    generation: GenerationOptions,
    loading: options.LanguageModelOptions,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no template.")] = False,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image for the prompt. May be repeated.")
    ] = None,
    as_json: options.Json = False,
    adapter: options.Adapter = None,
    tensor_parallel: Annotated[
        int, Option(metavar="N", min=1, help="Shard each layer across N MPI ranks.")
    ] = 1,
    pipeline_parallel: Annotated[
        int, Option(metavar="N", min=1, help="Split the layers into N pipeline stages.")
    ] = 1,
) -> None:
    """Answer a prompt, streaming the text as it is generated."""
    from lumora import models

    system, ranks, mesh = generation.system, tensor_parallel * pipeline_parallel, None
    if raw and system is not None:
        raise LumoraError("--system needs the chat template, which --raw turns off: drop one")
    if ranks > 1 and not mpi.is_rank():
        models.check_language_model(name)  # A wrong name is reported before any rank starts.
        return mpi.launch(ranks, invocation.obj, read_stdin() if prompt == "-" else "")
    if ranks > 1:
        mesh = mpi.join_mesh(tensor_parallel, pipeline_parallel, loading.device)
    if prompt == "-":
        prompt = mesh.agree(read_stdin() if mesh.rank == 0 else "") if mesh else read_stdin()
        prompt = prompt if raw else prompt.rstrip()  # Editors leave blank lines at the end.
    if not prompt and not raw:
        raise LumoraError("the prompt is empty: give some text, or pipe it in and write -")
    if image:  # A model that takes only text is reported before any weight is fetched.
        models.check_language_model(name, images=True)
    images = [models.read_image(path) for path in image or []]

    model = loading.load(name, adapter=adapter, device=mesh or loading.device)
    is_plain = raw or (system is None and not model.tokenizer.has_chat_template)
    messages = [] if system is None else [chat_message(model, "system", system)]
    messages.append(chat_message(model, "user", prompt, len(images)))
    ids = model.tokenizer.encode(prompt) if is_plain else model.tokenizer.encode_chat(messages)
    answer = TimedAnswer(model, ids, generation, images, is_plain)
    if is_plain and not raw:
        note("[this model has no chat template, so it continues the prompt as plain text]")
    if as_json:
        write_json(answer.record())
    else:
        answer.stream()
