"""The OpenAI API inside a worker.

A request is validated (`requests`) and turned into token ids (`conversation`, `prompts`).
`generation` then steps the engine. For each choice it samples a token (`choices`, `grammars`),
splits the text into reasoning, content and tool calls (`output_parser`), and formats the result
(`writers`, `responses`).

The other kinds of model have a module each: `embeddings`, `classification` and `transcriptions`.
"""
