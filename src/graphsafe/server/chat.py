"""`/v1/chat/completions`."""

from __future__ import annotations

import re
import secrets
from typing import TYPE_CHECKING, Any

from graphsafe.engine.markup import CHANNEL, MESSAGE, TAGS, THINK, THINK_END
from graphsafe.engine.outputs import Delta, Logprob, Logprobs
from graphsafe.engine.prompts import Prompt
from graphsafe.engine.stop_rules import StopRule
from graphsafe.errors import InputError
from graphsafe.server.bodies import ChatBody
from graphsafe.server.calls import call_grammar, callable_functions
from graphsafe.server.conversations import conversation
from graphsafe.server.jobs import Choice, Job, require_token_budget
from graphsafe.server.replies import ChannelReply, Reply, TaggedReply
from graphsafe.server.sampling import sampling_params, within_logprob_budget
from graphsafe.server.vocabulary import Vocabulary, finite

if TYPE_CHECKING:
    from graphsafe.engine.completion import Completion
    from graphsafe.engine.grammars import Grammar
    from graphsafe.engine.requests import Reception

_TEMPLATE_FIELDS = (
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)


class Dialect:
    """How this model marks the parts of a reply, going by its special tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        special = set(vocabulary.special.values())
        self.channels = {CHANNEL, MESSAGE} <= special
        self.needs_special_tokens = self.channels or not special.isdisjoint(TAGS)
        others = sorted(special.difference(TAGS), key=len, reverse=True)
        self.unwanted = re.compile("|".join(map(re.escape, others)) or "(?!)")


class ChatOrder:
    """A request whose options are checked. `accept` reads its messages, once its grammar is compiled."""

    def __init__(
        self, body: ChatBody, reception: Reception, vocabulary: Vocabulary, dialect: Dialect
    ) -> None:
        self._body, self._reception, self._vocabulary, self._dialect = body, reception, vocabulary, dialect
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true", field="top_logprobs")
        self._functions, forced = callable_functions(body)
        top = (body.top_logprobs or 0) if body.logprobs else None
        params, self.field_names = sampling_params(body, n=body.n or 1, logprobs=top), {"prompt": "messages"}
        if forced or (self._functions and params.constraint):
            params.structured_outputs = call_grammar(self._functions, None if forced else params.constraint)
            self.field_names |= {"structured_outputs": "tools"} if forced else {}
        self._strips = dialect.needs_special_tokens and params.skip_special_tokens and not params.constraint
        params.skip_special_tokens &= not self._strips
        self.params = reception.resolve(params)

    def read_prompt(self) -> tuple[Prompt, bool, bool]:
        """It, whether the reply begins inside a thought, and whether it begins with a channel."""
        body, reception = self._body, self._reception
        variables = {it: getattr(body, it) for it in _TEMPLATE_FIELDS if getattr(body, it) is not None}
        variables |= body.chat_template_kwargs or {}
        tools = body.tools if self._functions else None
        prompt = reception.read(conversation(reception.tokenizer, body.messages, variables, tools))
        if continues := variables.get("continue_final_message"):
            begun = str(body.messages[-1].get("content"))
            thinking = body.messages[-1]["role"] == "assistant" and THINK in begun and THINK_END not in begun
        else:
            thinking = prompt.opens_reply and (prompt.text or "").rstrip().endswith(THINK)
        channels = self._dialect.channels and not continues
        if self.params.constraint and (thinking or channels):  # A grammar leaves no room for reasoning.
            opening = f"{THINK_END}\n\n" if thinking else f"{CHANNEL}final{MESSAGE}"
            return _followed_by(prompt, opening, reception), False, False
        return prompt, thinking, channels

    def accept(self, grammar: Grammar | None, model_name: str) -> Job:
        body, reception, names = self._body, self._reception, {it.name for it in self._functions}
        prompt, thinking, channels = self.read_prompt()
        require_token_budget(len(prompt.token_ids) * self.params.n, "messages")
        params = within_logprob_budget(body, self.params, 1, reception.max_length - len(prompt.token_ids))
        request = reception.start(prompt, params, grammar=grammar)

        def new_reply() -> Reply:
            if grammar and not names:
                return Reply()
            return ChannelReply(names) if channels else TaggedReply(names, thinking=thinking)

        for completion in request.completions:
            completion.stop_rule = (
                None if grammar and not names else StopRule(thinking, channels, bool(names))
            )
        unwanted = self._dialect.unwanted if self._strips and not channels else None
        choices: dict[Completion, Choice] = {
            it: _ChatChoice(body, self._vocabulary, new_reply(), unwanted) for it in request.completions
        }
        return Job(
            body, model_name, ("chatcmpl", "chat.completion", "chat.completion.chunk"), [request], choices
        )


def _followed_by(prompt: Prompt, text: str, reception: Reception) -> Prompt:
    assert reception.tokenizer is not None
    return Prompt(
        None, prompt.token_ids + reception.tokenizer.encode_continuation(text, reception.max_length)
    )


class _ChatChoice:
    def __init__(
        self, body: ChatBody, vocabulary: Vocabulary, reply: Reply, unwanted: re.Pattern[str] | None
    ) -> None:
        self._body, self._vocabulary, self._reply, self._unwanted = body, vocabulary, reply, unwanted
        self._calls, self._begun = 0, False

    def render(self, delta: Delta, *, streamed: bool) -> dict[str, Any]:
        text = self._unwanted.sub("", delta) if self._unwanted else delta.text
        parts = self._reply.feed(text, final=delta.finish_reason is not None)
        message: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:  # Clients disagree on the name.
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        for name, arguments in parts.calls:
            if self._calls and self._body.parallel_tool_calls is False:
                break
            function = {"name": name, "arguments": arguments}
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append({"index": self._calls, **call} if streamed else call)
            self._calls += 1
        if self._calls and not streamed:
            message["content"] = parts.content or None
        fields: dict[str, Any] = {"delta" if streamed else "message": message, "logprobs": None}
        if delta.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._entry, delta.token_ids, delta.logprobs))}
        if self._calls and delta.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _entry(self, token: int, rated: Logprobs) -> dict[str, Any]:
        best = sorted(rated.items(), key=lambda it: it[1].rank)[: self._body.top_logprobs or 0]
        return {**self._rating(token, rated[token]), "top_logprobs": [self._rating(*it) for it in best]}

    def _rating(self, token: int, rating: Logprob) -> dict[str, Any]:
        raw = self._vocabulary.raw(token)
        return {"token": self._vocabulary.name(token), "logprob": finite(rating), "bytes": list(raw)}
