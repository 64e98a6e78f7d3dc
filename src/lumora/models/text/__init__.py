"""Tokenizers and chat templates. Start with `tokenizer`.

A message that spells a control token, such as `<|im_end|>`, must not act as one. `attribution`
finds those that the template itself wrote, and `control_tokens` encodes all others as plain text.
"""
