"""`lumora transcribe` turns a recording into text or subtitles."""

import sys
from typing import Annotated, Any, Literal

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import note, write, write_json


def transcribe(
    name: options.ModelName,
    audio: Annotated[
        str,
        Argument(
            metavar="AUDIO", help="A WAV, FLAC, MP3, Ogg or M4A file, or - for standard input."
        ),
    ],
    compiling: options.CompileOptions,
    language: Annotated[
        str | None, Option(metavar="CODE", help="Such as en or de. Default: it is detected.")
    ] = None,
    translate: Annotated[
        bool, Option("--translate", help="Translate the speech into English.")
    ] = False,
    prompt: Annotated[str | None, Option(help="Text that sets the spelling and the style.")] = None,
    output_format: Annotated[
        Literal["text", "srt", "vtt"], Option("--format", help="Plain text, or subtitles.")
    ] = "text",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Transcribe a recording, as text or subtitles."""
    from lumora import models

    # A damaged file is reported before the model is downloaded and compiled.
    samples = models.read_audio(sys.stdin.buffer.read() if audio == "-" else audio)
    model = models.load_transcriber(name, quantize=quantize, **vars(compiling))
    task = "translate" if translate else "transcribe"
    settings: dict[str, Any] = {"language": language, "task": task, "prompt": prompt}
    if output_format == "text" and not as_json:
        for segment in model.segments(samples, **settings):
            write(f"{segment.text.strip()}\n")
        return
    result = model.transcribe(samples, **settings)
    if as_json:
        write_json(result._asdict() | {"segments": [x._asdict() for x in result.segments]})
    else:
        write(result.srt() if output_format == "srt" else result.vtt())
        note(f"[{result.duration:.1f} s, in the language {result.language}]")
