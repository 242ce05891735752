"""The routes."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from graphsafe.engine.context import Scope
from graphsafe.errors import InputError, brief
from graphsafe.server import bodies, tokenizing
from graphsafe.server.access import Access
from graphsafe.server.chat import ChatOrder, Dialect
from graphsafe.server.completions import TextOrder, prompts_of
from graphsafe.server.conversations import conversation
from graphsafe.server.errors import ApiError, as_api_error, json_response
from graphsafe.server.fields import is_harmless
from graphsafe.server.gate import CLIENT_LEFT, Gate
from graphsafe.server.intake import Intake
from graphsafe.server.jobs import DONE, event
from graphsafe.server.metrics import Metrics
from graphsafe.server.sampling import in_own_words, sampling_params
from graphsafe.server.settings import MAX_BODY_BYTES, MAX_SEQUENCES, Settings
from graphsafe.server.vocabulary import Vocabulary

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.requests import Reception

_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _EventStream(web.StreamResponse):
    outcome = 200  # For the metrics: its status is sent before it can fail.


class Routes:
    def __init__(self, llm: LLM, settings: Settings, *, on_loopback: bool) -> None:
        self._llm, self._settings, self._started = llm, settings, int(time.time())
        scope = llm._scope()
        self._reception, self._driver = scope.reception, scope.driver
        self._vocabulary = Vocabulary(self._reception)
        self._dialect, self._metrics = Dialect(self._vocabulary), Metrics(llm)
        self._access = Access(settings, on_loopback=on_loopback)
        self.gate = Gate(settings, self._access, self._driver, self._metrics)
        self._intake = Intake(self.gate, settings.model_name)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self.gate.middleware], client_max_size=MAX_BODY_BYTES + 1)
        app.on_response_prepare.append(self._access.add_headers)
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

    def _reception_for(self, request: web.Request, body: bodies.Body) -> Reception:
        """A hit in the prefix cache shows in usage and timing, and would confirm a guess at a prompt."""
        return self._reception.partitioned(
            self._access.key_of(request), body.cache_salt, body.user, body.safety_identifier
        )

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._intake.read(request, bodies.ChatBody)
        self.gate.reserve(request, body.n or 1)
        new_order = partial(
            ChatOrder, body, self._reception_for(request, body), self._vocabulary, self._dialect
        )
        return await self._generate(request, body, new_order)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body = await self._intake.read(request, bodies.CompletionBody)
        self.gate.reserve(request, len(prompts_of(body)) * (body.n or 1))
        return await self._generate(
            request, body, partial(TextOrder, body, self._reception_for(request, body), self._vocabulary)
        )

    async def _generate(
        self,
        request: web.Request,
        body: bodies.GenerationBody,
        new_order: Callable[[], ChatOrder | TextOrder],
    ) -> web.StreamResponse:
        started, stream = time.monotonic(), _EventStream(headers=_EVENT_HEADERS)
        with in_own_words(body):
            order = await self._intake.work(request, new_order)
        try:
            with in_own_words(body, **order.field_names):
                grammar = await self._reception.grammars.compile_meanwhile(order.params.constraint)
                job = await self._intake.work(
                    request, partial(order.accept, grammar, self._settings.model_name)
                )
                if not body.stream:
                    return web.Response(body=await job.answer(self._driver), content_type="application/json")
                async with aclosing(job.events(self._driver)) as events:
                    async for data, last in events:
                        if not stream.prepared:  # Until now, a failure could still have its own status.
                            self._metrics.first_token_seconds.observe(time.monotonic() - started)
                            await stream.prepare(request)
                        await (stream.write_eof(data + DONE) if last else stream.write(data))
        except ConnectionError:
            stream.outcome = CLIENT_LEFT
        except Exception as error:
            if not stream.prepared:
                raise
            stream.outcome = (refusal := as_api_error(error)).status
            with suppress(ConnectionError):
                await stream.write_eof(event(refusal.body()) + DONE)
        return stream

    async def _program(self, request: web.Request) -> web.Response:
        if (program := self._settings.programs.get(name := request.match_info["name"])) is None:
            message = f"there is no program {brief(name)}; there are {', '.join(self._settings.programs)}"
            raise ApiError(404, message, code="program_not_found")
        fields, shared = await self._intake.fields(request), bodies.ProgramBody.__struct_fields__
        body = await self._intake.shaped(
            request, {it: fields[it] for it in shared if it in fields}, bodies.ProgramBody
        )
        if fields.get("stream"):
            raise InputError("a program cannot stream", field="stream")
        if (body.prompt is None) == (body.messages is None):
            raise InputError("give either prompt or messages", field="prompt")

        def accept() -> tuple[Any, ...]:
            reception = self._reception_for(request, body)
            others = (it for it in fields if it not in shared and not is_harmless(it, fields[it], fields))
            own = (*others, *program.options)
            options = program.checked({it: fields[it] for it in own if fields.get(it) is not None})
            params, prompt = reception.resolve(sampling_params(body)), body.prompt
            turns = body.messages and conversation(
                reception.tokenizer, body.messages, body.chat_template_kwargs
            )
            return Scope(reception, self._driver, MAX_SEQUENCES).context(turns or prompt), params, options

        with in_own_words(body, prompt="prompt" if body.messages is None else "messages"):
            result = await program.run(*await self._intake.work(request, accept))
        head = {
            "id": f"prog-{secrets.token_hex(12)}",
            "object": "program.result",
            "created": int(time.time()),
        }
        return json_response({**head, "model": self._settings.model_name, "program": name, "result": result})

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._intake.require_model(request.match_info["name"])
        return json_response(self._card())

    async def _tokenize(self, request: web.Request) -> web.Response:
        fields, intake, reception = await self._intake.fields(request), self._intake, self._reception
        if (fields.get("prompt") is None) == (fields.get("messages") is None):
            raise InputError("give either prompt or messages", field="prompt")
        if fields.get("messages") is None:
            text = await intake.shaped(request, fields, bodies.TokenizeBody)
            tokens = await intake.work(request, partial(tokenizing.tokenize, text, reception))
        else:
            chat = await intake.shaped(request, fields, bodies.ChatBody)
            new_order = partial(
                ChatOrder, chat, tokenizing.with_room(reception), self._vocabulary, self._dialect
            )
            with in_own_words(chat, prompt="messages"):
                tokens = await intake.work(request, lambda: new_order().read_prompt()[0].token_ids)
        return json_response({"count": len(tokens), "max_model_len": reception.max_length, "tokens": tokens})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._intake.read(request, bodies.DetokenizeBody)
        return json_response(
            await self._intake.work(request, partial(tokenizing.detokenize, body, self._reception))
        )

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        return json_response(tokenizing.tokenizer_info(self._reception))

    async def _health(self, request: web.Request) -> web.Response:
        self.gate.require_health()
        return json_response({"status": "ok"})

    async def _metrics_page(self, request: web.Request) -> web.Response:
        page = await asyncio.to_thread(self._metrics.page)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _card(self) -> dict[str, Any]:
        card = {"id": self._settings.model_name, "object": "model", "created": self._started}
        return {**card, "owned_by": "graphsafe", "max_model_len": self._llm.max_model_len}
