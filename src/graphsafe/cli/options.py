"""The options that several commands share."""

from __future__ import annotations

import functools
import inspect
import json
import typing
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphsafe.engine.params import SamplingParams
from graphsafe.engine.ranks.launch import find_launch
from graphsafe.errors import InputError, first_line, require_integer

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16 or float32.")]
Graphs = Annotated[
    str, Option(help="full; piecewise, to run attention eagerly; or off, to run everything so.")
]
System = Annotated[str | None, Option(help="A system message.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")]
SpeculativeJson = Annotated[
    str | None, Option(help="""JSON, such as {"method": "ngram", "num_speculative_tokens": 4}.""")
]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, Option("--model", "-m", help="A hub name or a folder.")] = DEFAULT_MODEL
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    graphs: Graphs = "full"
    streams: Annotated[str, Option(help="How many kernels may run side by side, or auto.")] = "auto"
    max_model_len: Annotated[int | None, Option(help="The longest prompt plus answer, in tokens.")] = None
    max_num_seqs: Annotated[int, Option(help="How many requests may run at once.")] = 256
    max_num_batched_tokens: Annotated[int, Option(help="The most tokens in one step.")] = 2048
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the cache.")] = None
    gpu_memory_utilization: Annotated[float | None, Option(help="The share of the GPU to fill.")] = None
    enable_prefix_caching: Annotated[bool, Option(help="Reuse what earlier prompts computed.")] = True
    load_format: Annotated[str, Option(help="auto, or dummy for random weights.")] = "auto"
    speculative_config: SpeculativeJson = None
    loops: Annotated[int | None, Option(help="A looped model's full depth. [default: its config's]")] = None
    loop_cache: Annotated[str, Option(help="per_depth, or shared, which changes outputs.")] = "per_depth"
    cpu_moe: Annotated[bool, Option("--cpu-moe", help="Keep and run all routed experts on the CPU.")] = False
    n_cpu_moe: Annotated[int | None, Option(help="Do so only for this many of the first layers.")] = None
    device_map: Annotated[str | None, Option(help="Layers by device, such as 0-11=cuda:0,12-=cpu.")] = None
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", help="Split every layer among this many processes.")
    ] = 1
    deterministic: Annotated[
        bool, Option("--deterministic", help="The same bits for a request, whatever else is running.")
    ] = False

    def follow_if_not_first(self) -> None:
        """Under torchrun, only the first rank goes on to read, listen and write."""
        if (launch := find_launch(self.tensor_parallel_size)) and launch.rank:
            self.load()

    def load(self) -> LLM:
        options = asdict(self)
        if (layers := options.pop("n_cpu_moe")) is not None:
            if self.cpu_moe:
                raise InputError("give either --cpu-moe or --n-cpu-moe")
            options["cpu_moe"] = require_integer("--n-cpu-moe", layers, 0)
        streams = int(self.streams) if self.streams.isdecimal() else self.streams
        speculation = read_speculative_config(self.speculative_config)
        from graphsafe.engine.llm import LLM

        return LLM(**{**options, "streams": streams, "speculative_config": speculation})


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 512
    temperature: Annotated[float | None, Option(help="0 is greedy. [default: the checkpoint's]")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens up to this probability.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages seen tokens.")] = None
    frequency_penalty: Annotated[float, Option(help="Subtracted each time a token was generated.")] = 0.0
    presence_penalty: Annotated[float, Option(help="Subtracted once if a token was generated.")] = 0.0
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="End the answer at this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False
    exit_threshold: Annotated[float | None, Option(help="Lets a looped model's tokens exit early.")] = None
    min_loops: Annotated[int | None, Option(help="The fewest loops for a token.")] = None
    max_loops: Annotated[int | None, Option(help="The most loops for a token.")] = None

    def __post_init__(self) -> None:
        self.params()  # A bad value is refused before the model loads.

    def params(self, **overrides: Any) -> SamplingParams:
        return SamplingParams(**{**asdict(self), **overrides})


def read_speculative_config(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--speculative-config is not valid JSON: {first_line(error)}") from None


def require_template_for_system(system: str | None, *, raw: bool) -> None:
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off")


def uses_template(llm: LLM, system: str | None, *, raw: bool) -> bool:
    return not raw and (system is not None or bool(getattr(llm.get_tokenizer(), "chat_template", None)))


def greedy_unless_asked(params: SamplingParams, llm: LLM) -> SamplingParams:
    """Sample only if the user or the checkpoint says something about sampling."""
    hints = (params.temperature, params.top_p, params.top_k, params.min_p, params.seed)
    asked = any(hint is not None for hint in hints) or params.n > 1
    wanted = asked or llm.get_default_sampling_params().temperature is not None
    return params if wanted else replace(params, temperature=0.0)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a dataclass parameter as an option of its own."""
    hints = typing.get_type_hints(command, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if is_dataclass(hint)}
    own = inspect.signature(command).parameters.values()
    parameters = [it.replace(annotation=hints[it.name]) for it in own if it.name not in groups]
    for group in groups.values():
        types = typing.get_type_hints(group, include_extras=True)
        parameters += [
            inspect.Parameter(
                it.name, inspect.Parameter.KEYWORD_ONLY, default=it.default, annotation=types[it.name]
            )
            for it in fields(group)
        ]

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{it.name: values.pop(it.name) for it in fields(group)})
        command(**values)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
