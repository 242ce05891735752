"""From a request's fields to the engine's parameters, and back to those fields for an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError
from graphsafe.server.bodies import GenerationBody, SamplingBody
from graphsafe.server.settings import MAX_LOGPROB_ENTRIES

_SAME_NAMES = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty",
    "logit_bias", "seed", "stop_token_ids", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output",
    "exit_threshold", "min_loops", "max_loops",
)  # fmt: skip
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


def token_limit(body: SamplingBody) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens


def sampling_params(body: SamplingBody, **overrides: Any) -> SamplingParams:
    options = {name: value for name in _SAME_NAMES if (value := getattr(body, name)) is not None}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    options |= {"stop": [it for it in stops if it], "max_tokens": token_limit(body)}
    if structures := _structures(body):
        if len(structures) > 1:
            raise InputError(f"give only one of {' and '.join(structures)}", field=list(structures)[-1])
        (options["structured_outputs"],) = structures.values()
    return SamplingParams(**{**options, **overrides})


def within_logprob_budget(
    body: GenerationBody, params: SamplingParams, prompts: int, room: int
) -> SamplingParams:
    """An answer that is not streamed holds all its logprobs at once. At most `room` tokens can follow."""
    if body.stream or params.logprobs is None:
        return params
    most = MAX_LOGPROB_ENTRIES // (prompts * params.n * (params.logprobs + 2))
    if params.max_tokens is not None and min(params.max_tokens, room) > most:
        advice = f"stream it, or ask for {most:,} tokens at most"
        raise InputError(f"an answer may hold {MAX_LOGPROB_ENTRIES:,} logprobs; {advice}", field="max_tokens")
    return params if params.max_tokens or room <= most else replace(params, max_tokens=most)


@contextmanager
def in_own_words(body: SamplingBody, **names: str) -> Iterator[None]:
    """An error inside names the field as the request spelled it."""
    try:
        yield
    except InputError as error:
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if error.field == "structured_outputs" and (structures := _structures(body)):
            names.setdefault(error.field, next(iter(structures)))
        error.field = names.get(error.field or "", error.field)
        raise


def _structures(body: SamplingBody) -> dict[str, dict[str, Any]]:
    """By the field that asks for each."""
    found = {
        it: {it.removeprefix("guided_"): value} for it in _GUIDED if (value := getattr(body, it)) is not None
    }
    if body.structured_outputs:
        found["structured_outputs"] = body.structured_outputs
    if (wanted := body.response_format) and wanted.json_schema and wanted.type != "json_schema":
        raise InputError("response_format.json_schema needs the type json_schema", field="response_format")
    if wanted and wanted.schema is not None:
        message = "response_format.schema is not supported; use response_format.json_schema.schema"
        raise InputError(message, field="response_format.schema")
    if wanted and wanted.type == "json_object":
        found["response_format"] = {"json_object": True}
    elif wanted and wanted.type == "json_schema":
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise InputError("response_format.json_schema.schema is required", field="response_format")
        found["response_format"] = {"json": wanted.json_schema.schema}
    return found
