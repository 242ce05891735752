"""A field that the server does not implement is refused, unless it is known to be harmless."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from graphsafe.errors import InputError, brief

# Clients send these for billing, tracing, routing or speed. None changes the answer.
_HARMLESS = {
    # OpenAI
    "metadata", "store", "service_tier", "prediction", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options",
    # vLLM. The last is about its slow tokenizers: no space is ever put between tokens here.
    "request_id", "priority", "guided_decoding_backend", "stream_interval", "spaces_between_special_tokens",
    # llama.cpp and Ollama
    "cache_prompt", "id_slot", "timings_per_token", "return_progress", "keep_alive",
    "mirostat_tau", "mirostat_eta",  # These do nothing without mirostat.
    # Open WebUI and OpenRouter
    "chat_id", "session_id", "id", "background_tasks", "usage", "provider",
}  # fmt: skip
# A message may also have any field that the chat template reads.
_IN_MESSAGES = {
    "role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content", "thinking",
    # Clients send back whatever they keep with a message.
    "refusal", "annotations", "parsed", "id", "index", "type", "status", "timestamp", "metadata", "tool_name",
    "provider_specific_fields", "reasoning_details", "thinking_blocks", "cache_control", "finish_reason",
}  # fmt: skip
_NO_CODE = "the server never runs uploaded code"
# Each with the values that ask for nothing, and advice.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "best_of": ((0, 1), "ask for n with logprobs, and choose"),
    "min_tokens": ((0,), "ignore_eos gives exactly max_tokens"),
    "use_beam_search": ((False,), "use /v1/programs/beam_search"),
    "length_penalty": ((1,), "use /v1/programs/beam_search"),
    "logits_processors": ((), _NO_CODE),
    "chat_template": ((), _NO_CODE),
    "functions": ((), "use tools"),
    "function_call": (("none",), "use tool_choice"),
    "suffix": ((), "write the model's fill-in tokens in the prompt"),
    "allowed_token_ids": ((), "use logit_bias or guided_choice"),
    "bad_words": ((), "use logit_bias or guided_regex"),
    "truncate_prompt_tokens": ((0,), "use /tokenize, and send fewer"),
    "prompt_logprobs": ((), "use echo and logprobs on /v1/completions"),
    "echo": ((False,), "only /v1/completions has it"),
    "regex": ((), "use guided_regex"),
    "grammar": ((), "use guided_grammar"),
    "json_schema": ((), "use response_format"),
    "structural_tag": ((), "use tool_choice or guided_grammar"),
    "repeat_penalty": ((1,), "use repetition_penalty"),
    "n_predict": ((-1,), "use max_tokens"),
    "max_new_tokens": ((), "use max_tokens"),
    "typical_p": ((1,), "use top_p or min_p"),
    "mirostat": ((0,), "use top_p or min_p"),
    "lora_path": ((), "merge the adapter into the model"),
    "documents": ((), "put them in a message, or in chat_template_kwargs if the template reads them"),
    "return_tokens_as_token_ids": ((False,), "use return_token_ids"),
    "return_token_strs": ((False,), "use /detokenize"),
    "modalities": ((["text"],), "the server gives only text"),
    "verbosity": (("medium",), "ask for that in a message"),
    "include_reasoning": ((True,), "leave the reasoning field unread"),
    "stream": ((False,), "this route cannot stream"),
    "n": ((1,), "this route has one result"),
}


def is_harmless(name: str, value: object, fields: Mapping[str, Any]) -> bool:
    if name == "best_of" and value == fields.get("n"):
        return True
    if (
        name == "min_tokens"
        and fields.get("ignore_eos") is True
        and not (fields.get("stop") or fields.get("stop_token_ids"))
    ):
        return True
    if (name, value) == ("json_schema", {}) or (name == "function_call" and value and fields.get("tools")):
        return False
    if name in _UNSUPPORTED and (value in _UNSUPPORTED[name][0] or value in ("", [], {})):
        return True
    return value is None or name in _HARMLESS


def refuse_unknown_in_message(message: Mapping[str, Any], place: str, template: str) -> None:
    for name, value in message.items():
        if (
            name not in _IN_MESSAGES
            and value
            and not re.search(rf"""[."']{re.escape(name[:80])}\b""", template)
        ):
            field, advice = (
                f"{place}.{name[:80]}",
                "use tool_calls" if name == "function_call" else "leave it out",
            )
            raise InputError(f"{field} is not supported; {advice}", field=field)


def refuse_unknown(fields: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in fields.items():
        if name not in known and not is_harmless(name, value, fields):
            if name in _UNSUPPORTED:
                raise InputError(f"{name} is not supported; {_UNSUPPORTED[name][1]}", field=name)
            near = get_close_matches(name[:80].lower(), known, 1, cutoff=0.8)
            advice = f"did you mean {near[0]}?" if near else "leave it out"
            raise InputError(f"{brief(name)} is not a field of this route; {advice}", field=name[:80])
