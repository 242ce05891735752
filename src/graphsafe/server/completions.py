"""`/v1/completions`."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING, Any

from graphsafe.engine.outputs import Delta, Logprobs
from graphsafe.errors import InputError, blaming
from graphsafe.server.bodies import CompletionBody
from graphsafe.server.jobs import Choice, Job, require_token_budget
from graphsafe.server.sampling import sampling_params, token_limit, within_logprob_budget
from graphsafe.server.settings import MAX_LOGPROB_ENTRIES
from graphsafe.server.vocabulary import Vocabulary, finite

if TYPE_CHECKING:
    from graphsafe.engine.completion import Completion
    from graphsafe.engine.grammars import Grammar
    from graphsafe.engine.prompts import Prompt
    from graphsafe.engine.requests import Reception


def prompts_of(body: CompletionBody) -> list[Any]:
    several = isinstance(body.prompt, list) and isinstance(body.prompt[0], (str, list))
    return list(body.prompt) if several else [body.prompt]


class TextOrder:
    """A request whose options are checked. `accept` reads its prompts, once its grammar is compiled."""

    def __init__(self, body: CompletionBody, reception: Reception, vocabulary: Vocabulary) -> None:
        self._body, self._reception, self._vocabulary = body, reception, vocabulary
        self._only_scores = token_limit(body) == 0 and bool(body.echo)
        options: dict[str, Any] = {"n": body.n or 1, "logprobs": body.logprobs}
        if body.echo:
            options["prompt_logprobs"] = body.logprobs
        if self._only_scores:
            options["max_tokens"] = 1
        self.params = reception.resolve(sampling_params(body, **options))
        self.field_names: dict[str, str] = {}

    def accept(self, grammar: Grammar | None, model_name: str) -> Job:
        body, reception, top = self._body, self._reception, self.params.prompt_logprobs
        prompts = _read_prompts(body, reception)
        tokens = sum(len(it.token_ids) for it in prompts) * self.params.n
        if top is not None and tokens * (top + 2) > MAX_LOGPROB_ENTRIES:
            raise InputError(f"echo may give {MAX_LOGPROB_ENTRIES:,} logprobs at most", field="logprobs")
        room = reception.max_length - min(len(it.token_ids) for it in prompts)
        params = within_logprob_budget(body, self.params, len(prompts), room)
        requests = [reception.start(prompt, params, grammar=grammar) for prompt in prompts]
        choices: dict[Completion, Choice] = {}
        for request in requests:
            echoed = _echo(request.prompt, reception) if body.echo else None
            for completion in request.completions:
                scorer = request.completions[0]
                if body.stream and top is not None:  # It may have to echo before the first can.
                    scorer, completion.prompt_logprobs = completion, [None]
                choices[completion] = _TextChoice(scorer, self._vocabulary, echoed, self._only_scores)
        return Job(body, model_name, ("cmpl", "text_completion", "text_completion"), requests, choices)


def _read_prompts(body: CompletionBody, reception: Reception) -> list[Prompt]:
    given, prompts, tokens = prompts_of(body), [], 0
    for index, prompt in enumerate(given):
        with blaming("prompt" if len(given) == 1 else f"prompt[{index}]"):
            if not isinstance(prompt, (str, list)):
                raise InputError("it must be text or a list of token ids")
            fields = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            if isinstance(prompt, str) and body.add_special_tokens is False and reception.tokenizer:
                ids = reception.tokenizer.encode(prompt, reception.max_length, add_special_tokens=False)
                fields["prompt_token_ids"] = ids
            prompts.append(reception.read(fields))
        require_token_budget(tokens := tokens + len(prompts[-1].token_ids) * (body.n or 1), "prompt")
    return prompts


def _echo(prompt: Prompt, reception: Reception) -> str:
    if prompt.text is not None:
        return prompt.text
    return reception.tokenizer.decode(prompt.token_ids) if reception.tokenizer else ""


def _spaces_before(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))


class _TextChoice:
    def __init__(
        self, scorer: Completion, vocabulary: Vocabulary, echoed: str | None, only_scores: bool
    ) -> None:
        self._scorer, self._vocabulary = scorer, vocabulary
        self._echoed, self._only_scores = echoed, only_scores
        self._spare_space = False
        self._text = ""  # All that it has sent, if it has logprobs.
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def render(self, delta: Delta, *, streamed: bool) -> dict[str, Any]:
        text, (echoed, self._echoed) = "" if self._only_scores else delta.text, (self._echoed, None)
        if self._only_scores:
            delta.token_ids, delta.finish_reason = [], "length"
        if delta.logprobs is None:
            return {"text": (echoed or "") + text, "logprobs": None}
        logprobs: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        scorer, self._text = self._scorer, self._text + (echoed or "") + text
        if echoed is not None:
            # SentencePiece gives a text's first word a space that the text does not have.
            special = self._vocabulary.special
            pieces = (
                self._vocabulary.raw(it)
                for it in scorer.token_ids[: scorer.prompt_length]
                if it not in special
            )
            self._spare_space = _spaces_before(b"".join(pieces)) > _spaces_before(echoed.encode())
            for token, rated in zip(scorer.token_ids, scorer.prompt_logprobs or (), strict=False):
                name = special.get(token)  # The tokenizer may have added it.
                self._add(logprobs, token, rated, shown=not name or echoed.startswith(name, self._offset))
            self._offset = len(echoed)
        for token, rated in zip(delta.token_ids, delta.logprobs, strict=False):
            hidden = scorer.params.skip_special_tokens and token in self._vocabulary.special
            self._add(logprobs, token, rated, shown=not hidden)
        return {"text": (echoed or "") + text, "logprobs": logprobs}

    def _add(
        self, logprobs: dict[str, list[Any]], token: int, rated: Logprobs | None, *, shown: bool
    ) -> None:
        name, top = self._vocabulary.name, None
        if rated:  # Worst first, so that the better of two tokens with one spelling stays.
            ranked = sorted(rated.items(), key=lambda it: -it[1].rank)
            top = dict(reversed({name(other): finite(rating) for other, rating in ranked}.items()))
        logprobs["tokens"].append(name(token))
        logprobs["token_logprobs"].append(finite(rated[token]) if rated else None)
        logprobs["top_logprobs"].append(top)
        logprobs["text_offset"].append(self._offset)
        piece = self._characters.decode(self._vocabulary.raw(token)) if shown else ""
        lacks_space = self._spare_space or self._text[self._offset : self._offset + 1] not in (" ", "")
        is_added = piece.startswith(" ") and lacks_space  # It does so again after a special token.
        self._spare_space &= not piece
        self._offset += len(piece) - is_added
