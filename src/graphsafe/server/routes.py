"""The routes. What may take long, such as tokenizing a large body or compiling a schema, runs on a thread."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from graphsafe.engine import grammars
from graphsafe.engine.prompts import checked_ids
from graphsafe.errors import InputError, blaming, brief
from graphsafe.server import bodies
from graphsafe.server.chat import Dialect, accept_chat
from graphsafe.server.completions import accept_completion, prompts_of
from graphsafe.server.conversations import conversation
from graphsafe.server.errors import ApiError, as_api_error, json_response
from graphsafe.server.gate import Gate
from graphsafe.server.jobs import DONE, Job, event
from graphsafe.server.metrics import Metrics
from graphsafe.server.sampling import in_own_words, is_structured, sampling_params
from graphsafe.server.settings import BODY_SECONDS, MAX_BODY_BYTES, MAX_PROMPT_TOKENS, MAX_SEQUENCES, Settings
from graphsafe.server.vocabulary import Vocabulary

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.tokenizer import Tokenizer

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=bodies.Body)
_QUICK_BYTES = 4096
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Routes:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm, self._settings, self._started = llm, settings, int(time.time())
        scope = llm._scope()
        self._reception, self.driver = scope.reception, scope.driver
        self._vocabulary = Vocabulary(self._reception)
        self._dialect, self._metrics = Dialect(self._vocabulary), Metrics(llm)
        self.gate = Gate(settings, self.driver, self._metrics)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self.gate.middleware], client_max_size=MAX_BODY_BYTES + 1)
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/completions", self._completions),
                web.post("/v1/programs/{name}", self._program),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/tokenizer_info", self._tokenizer_info),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics_page),
            ]
        )
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, _ = await self._read(request, bodies.ChatBody)
        self.gate.reserve(request, body.n or 1)
        known = self._reception, self._vocabulary, self._dialect, self._settings.model_name
        return await self._respond(request, body, partial(accept_chat, body, *known))

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body, _ = await self._read(request, bodies.CompletionBody)
        self.gate.reserve(request, len(prompts_of(body)) * (body.n or 1))
        known = self._reception, self._vocabulary, self._settings.model_name
        return await self._respond(request, body, partial(accept_completion, body, *known))

    async def _program(self, request: web.Request) -> web.Response:
        if (program := self._settings.programs.get(name := request.match_info["name"])) is None:
            message = f"there is no program {brief(name)}; there are {', '.join(self._settings.programs)}"
            raise ApiError(404, message, code="program_not_found")
        body, fields = await self._read(request, bodies.ProgramBody)
        own = (it for it in fields if it in program.options or it not in body.__struct_fields__)
        options = program.checked({it: fields[it] for it in own if fields[it] is not None})
        with in_own_words(body, prompt="prompt" if body.messages is None else "messages"):
            params = self._reception.resolve(sampling_params(body))
            prompt = self._prompt(body.prompt, body.messages, body.chat_template_kwargs)
            context = await _working(request, partial(self._llm._scope(MAX_SEQUENCES).context, prompt))
            result = await program.run(context, params, options)
        head = {
            "id": f"prog-{secrets.token_hex(12)}",
            "object": "program.result",
            "created": int(time.time()),
        }
        return json_response({**head, "model": self._settings.model_name, "program": name, "result": result})

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._require_model(request.match_info["name"])
        return json_response(self._card())

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._read(request, bodies.TokenizeBody)
        tokenizer, options = self._tokenizer(), dict(body.chat_template_kwargs or {})
        bodies.shaped(body.tools or [], list[bodies.Tool], within="tools")
        if body.add_generation_prompt is not None:
            options["add_generation_prompt"] = body.add_generation_prompt

        def tokenize() -> list[int]:
            text = prompt = self._prompt(body.prompt, body.messages, options, body.tools)
            with blaming("prompt" if body.messages is None else "messages"):
                if body.messages is not None:
                    text = tokenizer.render_chat(prompt["messages"], prompt["chat_template_kwargs"])
                special = (
                    body.messages is None if body.add_special_tokens is None else body.add_special_tokens
                )
                return tokenizer.encode(text, MAX_PROMPT_TOKENS, add_special_tokens=special)

        tokens = await _working(request, tokenize)
        return json_response(
            {"count": len(tokens), "max_model_len": self._llm.max_model_len, "tokens": tokens}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._read(request, bodies.DetokenizeBody)
        tokenizer = self._tokenizer()
        size = max(self._reception.vocab_size, len(tokenizer.backend))
        with blaming("tokens"):
            text = await _working(request, lambda: tokenizer.decode(checked_ids(body.tokens, size)))
        return json_response({"prompt": text})

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        return json_response({name: getattr(self._tokenizer().backend, name) for name in names})

    async def _health(self, request: web.Request) -> web.Response:
        self.gate.require_health()
        return json_response({"status": "ok"})

    async def _metrics_page(self, request: web.Request) -> web.Response:
        page = await asyncio.to_thread(self._metrics.page)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _read(self, request: web.Request, shape: type[AnyBody]) -> tuple[AnyBody, dict[str, Any]]:
        too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                data = await request.read()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError("the body is cut short, or not encoded as its headers say") from None
        fields = await _working(request, partial(bodies.parse, data))
        body = bodies.shaped(fields, shape)
        if body.model:
            self._require_model(body.model)
        return body, fields

    async def _respond(
        self, request: web.Request, body: bodies.GenerationBody, accept: Callable[[], Job]
    ) -> web.StreamResponse:
        started = time.monotonic()
        if is_structured(body) or getattr(body, "tools", None):
            job = await asyncio.wrap_future(grammars.WORKERS.submit(accept))
        else:
            job = await _working(request, accept)
        if not body.stream:
            with in_own_words(body):
                return web.Response(body=await job.answer(self.driver), content_type="application/json")
        response = web.StreamResponse(headers=_EVENT_HEADERS)
        with suppress(ConnectionError):
            try:
                async with aclosing(job.events(self.driver)) as events:
                    async for data, last in events:
                        if not response.prepared:  # Until now, a failure could still have its own status.
                            self._metrics.first_token_seconds.observe(time.monotonic() - started)
                            await response.prepare(request)
                        await (response.write_eof(data + DONE) if last else response.write(data))
            except Exception as error:
                if not response.prepared or isinstance(error, ConnectionError):
                    raise
                await response.write_eof(event(as_api_error(error).body()) + DONE)
        return response

    def _prompt(
        self, prompt: object, messages: list[Any] | None, options: dict[str, Any] | None, tools: Any = None
    ) -> Any:
        if (prompt is None) == (messages is None):
            raise InputError("give either prompt or messages", field="prompt")
        return (
            prompt if messages is None else conversation(self._reception.tokenizer, messages, options, tools)
        )

    def _tokenizer(self) -> Tokenizer:
        if self._reception.tokenizer is None:
            raise InputError("this model has no tokenizer")
        return self._reception.tokenizer

    def _require_model(self, name: str) -> None:
        if name != self._settings.model_name:
            message = f"the model {brief(name)} does not exist; this server has {self._settings.model_name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._settings.model_name, "object": "model", "created": self._started}
        return {**card, "owned_by": "graphsafe", "max_model_len": self._llm.max_model_len}


async def _working(request: web.Request, work: Callable[[], Result]) -> Result:
    """A thread costs more than a small body's work does."""
    return work() if request.content.total_bytes <= _QUICK_BYTES else await asyncio.to_thread(work)
