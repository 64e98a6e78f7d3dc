"""Request fields that would change an answer, and that the server does not implement.

Each is listed with its neutral values, which change nothing. A request with any other value is
rejected. A field that only tunes one of these, as `mirostat_tau` does, needs no entry.
"""

from typing import Any

NeutralValues = dict[str, tuple[Any, ...]]

_OPENAI: NeutralValues = {
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "context_management": ([],),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "previous_response_id": (),
    "suffix": ("",),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_LLAMA_CPP: NeutralValues = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "image_data": ([],),
    "json_schema": (),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "samplers": (),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
}
_VLLM: NeutralValues = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "guided_json": (),
    "guided_regex": ("",),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "media_io_kwargs": ({},),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "structured_outputs": (),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
# Clients that are written for several servers send these too.
_OTHER_SERVERS: NeutralValues = {"max_new_tokens": (), "num_predict": (-1,), "top_a": (0,)}

_GENERATION = _OPENAI | _LLAMA_CPP | _VLLM | _OTHER_SERVERS
CHAT: NeutralValues = _GENERATION | {"add_special_tokens": (False,), "echo": (False,)}
COMPLETION: NeutralValues = _GENERATION | {"add_special_tokens": (True,)}
MESSAGE: NeutralValues = {"audio": (), "function_call": ()}
EMBEDDINGS: NeutralValues = {
    "add_special_tokens": (True,),
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "normalize": (),
    "use_activation": (),
}
CLASSIFY: NeutralValues = {
    "activation": (True,),
    "add_special_tokens": (True,),
    "messages": (),
    "softmax": (True,),
}
RERANK: NeutralValues = {
    "activation": (True,),
    "chat_template_kwargs": ({},),
    "instruction": ("",),
    "max_chunks_per_doc": (1,),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "rank_fields": (["text"],),
    "raw_scores": (),
    "return_embeddings": (False,),
    "top_k": (),
}
DOCUMENT: NeutralValues = {"image": ()}
