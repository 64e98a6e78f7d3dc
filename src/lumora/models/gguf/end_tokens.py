"""The tokens that end generation, as llama.cpp finds them: by the file's ids, and by their text."""

from collections.abc import Mapping, Sequence

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # The types of tokens.
_BAR, _SPACE = "\uff5c", "\u2581"  # DeepSeek spells its tokens with these.
# A file has room for one end token of each role, so these end generation whatever it says.
_END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>",
}
# The markers of fill-in-the-middle prompts. Each is looked for by its text if the file gives no id.
_FIM_TEXTS = {
    "fim_pre": [
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", f"<{_BAR}fim{_SPACE}begin{_BAR}>"),
        *("<PRE>", f"{_SPACE}<PRE>", "<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
    ],
    "fim_suf": [
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", f"<{_BAR}fim{_SPACE}hole{_BAR}>"),
        *("<SUF>", f"{_SPACE}<SUF>", "<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
    ],
    "fim_mid": [
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", f"<{_BAR}fim{_SPACE}end{_BAR}>"),
        *("<MID>", f"{_SPACE}<MID>", "<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
    ],
    "fim_pad": ["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
    "fim_rep": ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"],
    "fim_sep": ["<|file_sep|>", "<|plamo:file_separator|>"],
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Each is the middle of a key, as in `tokenizer.ggml.eot_token_id`.
ROLES = ("eot", "eom", *_FIM_TEXTS, *_OLDER_ROLES.values())


def find_end_tokens(
    tokens: Sequence[str], types: Sequence[int], roles: Mapping[str, int]
) -> tuple[set[int], list[int]]:
    """The ids that end generation, and the tokens' types, corrected for what their texts show.

    `roles` has the ids that the file states.
    """
    ids, corrected = {token: i for i, token in enumerate(tokens)}, list(types)
    guessed = {}
    for role, texts in _FIM_TEXTS.items():
        present = [ids[text] for text in texts if text in ids]
        if present and role not in roles and _OLDER_ROLES.get(role) not in roles:
            guessed[role] = present[0]
    by_text = {ids[text] for text in _END_TEXTS if text in ids}
    ends = by_text | {i for role, i in {**guessed, **roles}.items() if role in _ENDING_ROLES}
    for i in (*by_text, *guessed.values()):
        corrected[i] = CONTROL

    texts_of_ends = {tokens[i] for i in ends}
    # In the Harmony and Solar formats, <|end|> closes one part of an answer, and more follows.
    has_calls = texts_of_ends & {"<|call|>", "<|calls|>"}
    if "<|end|>" in ids and has_calls and texts_of_ends & {"<|return|>", "<|flush|>"}:
        ends.remove(ids["<|end|>"])
        corrected[ids["<|end|>"]] = USER_DEFINED
    # In Gemma 4, PLaMo and Beam, which are recognised by these tokens, </s> is only the HTML tag.
    is_html = texts_of_ends & {"<|tool_response>", "<|plamo:eos|>"}
    if "</s>" in ids and (is_html or '<rfl:parameter name="' in ids):
        ends.remove(ids["</s>"])
        corrected[ids["</s>"]] = NORMAL
    elif "</s>" in ids and types[ids["</s>"]] != CONTROL:
        corrected[ids["</s>"]] = USER_DEFINED  # It may be the tag here too, so decoding shows it.
    return ends, corrected
