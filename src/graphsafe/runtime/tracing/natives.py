"""What each function that is written in C does. One that is not listed here makes its caller fall back."""

from __future__ import annotations

import builtins
import enum
import re
import types
from collections.abc import Sequence
from functools import cache
from typing import Any

from graphsafe.runtime.guards.natures import native_base
from graphsafe.runtime.source import is_library

FUNCTION_TYPES = frozenset(
    {
        types.BuiltinFunctionType,
        type(re.compile("").match),  # A method that knows its defining class.
        types.MethodWrapperType,
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
        types.ClassMethodDescriptorType,
    }
)


class Deed(enum.Enum):
    NOTHING = enum.auto()  # It looks into no argument, or its whole effect is followed by other means.
    STORES = enum.auto()  # It looks into its own object, and only keeps or compares the other arguments.
    COPIES = enum.auto()  # It looks at the top level of its arguments.
    COMPUTES = enum.auto()  # It may look at all that they contain.
    APPLIES = enum.auto()  # It may also call them.
    GETS = enum.auto()  # It returns a setting of the process, which can be read again.
    SETS = enum.auto()
    PLACE = enum.auto()  # It tells where a tensor lies, which is not so for the graph's copy of an argument.
    EXCEPTION = enum.auto()  # It tells which exception is being handled.
    FRAME = enum.auto()
    ADDRESS = enum.auto()
    HOST_READ = enum.auto()
    WAITS = enum.auto()
    RESEEDS = enum.auto()
    DRAWS = enum.auto()
    CLOCK = enum.auto()
    PRINTS = enum.auto()
    EXTENSION = enum.auto()  # It belongs to another package, and may launch work on the GPU.
    UNKNOWN = enum.auto()


_TENSOR = r"torch\.(TensorBase|Tensor|_VariableFunctionsClass)"
_STREAMS = r"torch\.(Stream|Event|_Cuda(Stream|Event)Base)"
_CONTAINER = r"(builtins\.(list|dict|set|frozenset|tuple)|collections\.(deque|OrderedDict|defaultdict))"
# The first rule that matches the whole name decides. Names in `torch._C` count as torch's own.
_RULES = (
    (Deed.HOST_READ, rf"{_TENSOR}\.(item|tolist|numpy|__bool__|__float__|__int__|apply_|map2?_)"),
    (Deed.WAITS, rf"{_STREAMS}\.(synchronize|query|elapsed_time)"),
    (Deed.WAITS, r"torch\._(cuda_synchronize|cuda_emptyCache|accelerator_synchronizeDevice)"),
    (Deed.ADDRESS, rf"{_TENSOR}\.(const_)?data_ptr|torch\.StorageBase\.data_ptr|torch\._to_dlpack\w*"),
    (Deed.PLACE, rf"{_TENSOR}\.(storage_offset|untyped_storage|is_inference|_is_view|is_set_to)"),
    (Deed.RESEEDS, r"torch\.Generator\.(?!__(eq|ne|hash|repr)__)\w+"),
    (Deed.DRAWS, r"_random\..*|numpy\.random\..*|posix\.(urandom|getrandom)|nt\.urandom|_uuid\..*"),
    (Deed.CLOCK, r"time\..*|datetime\.\w+\.(now|utcnow|today)"),
    (Deed.PRINTS, r"builtins\.print"),
    (Deed.EXCEPTION, r"sys\.(exc_info|exception)"),
    (Deed.FRAME, r"sys\._getframe"),
    (Deed.UNKNOWN, r"builtins\.(input|breakpoint)|_?decimal\.(get|set|local)context"),
    (Deed.UNKNOWN, rf"{_TENSOR}\.from_file|numpy\..*(fromfile|tofile|dump|_load_from_filelike)"),
    (Deed.NOTHING, r"builtins\.(isinstance|issubclass|callable|locals|__build_class__|eval|exec|compile)"),
    (Deed.NOTHING, r"builtins\.(type|super|slice|property|staticmethod|classmethod|method|function)\.\w+"),
    (Deed.NOTHING, r"builtins\.(object\.__(new|init|init_subclass|eq|ne)__"
                   r"|\w*(Error|Exception|Warning)\.\w+)"),
    (Deed.NOTHING, r"builtins\.(Stop\w*Iteration|\w+_descriptor)\.\w+|_?operator\.is_(not)?"),
    (Deed.NOTHING, r"(functools\.partial|types\.SimpleNamespace"
                   r"|_?functools\._lru_cache_wrapper)\.__(new|init)__"),
    (Deed.NOTHING, r"_contextvars\.(ContextVar|Token)\.\w+|_abc\..*"),
    (Deed.NOTHING, r"_?typing\..*|types\.(GenericAlias|UnionType).*"),
    (Deed.NOTHING, r"sys\.(intern|getsizeof|audit|get(filesystem|default)encod\w+)"),
    (Deed.NOTHING, r"gc\.collect|_?io\.text_encoding|_thread\.allocate_lock"),
    (Deed.NOTHING, r"_warnings\._filters_mutated\w*|_weakref\._remove_dead_weakref"),
    (Deed.STORES, rf"{_CONTAINER}\.(append\w*|insert|add|pop\w*"
                  r"|discard|clear|copy|keys|values|items|move_to_end)"),
    (Deed.STORES, rf"{_CONTAINER}\.__(getitem|setitem|delitem|len|iter|reversed)__"),
    (Deed.STORES, r"builtins\.generator\.send"),
    (Deed.COPIES, rf"{_CONTAINER}\.(__new__|__init__|extend\w*|update|fromkeys)"),
    (Deed.COPIES, r"builtins\.((zip|enumerate|reversed|range)\.\w+|any|all)"),
    (Deed.APPLIES, r"builtins\.((map|filter)\.__new__|sorted|min|max|iter|list\.sort)"),
    (Deed.APPLIES, r"_?functools\.(reduce|cmp_to_key)"),
    (Deed.APPLIES, r"itertools\..*|_bisect\..*|re\.Pattern\.subn?|numpy\.frompyfunc|_operator\.call"),
    (Deed.COMPUTES, r"(builtins|c?math|_?operator|_?collections|_heapq"
                    r"|_?struct|array|_json|re|_sre|_string)\..*"),
    (Deed.COMPUTES, r"(unicodedata|binascii|zlib|_hashlib|_md5"
                    r"|_sha\w+|_blake2|_codecs|_?decimal|datetime)\..*"),
    (Deed.COMPUTES, r"(numpy|_statistics|_stat|_?ast|_csv|types|weakref|_math_integer|zoneinfo)\..*"),
    (Deed.COMPUTES, r"_io\.(StringIO|BytesIO)\.\w+"),
    (Deed.COMPUTES, r"_thread\.(lock|RLock|_local)\.\w+|_queue\.SimpleQueue\.\w+"),
    (Deed.COMPUTES, r"(posix|nt)\.(fspath|_path_(normpath|splitroot\w*))"),
    (Deed.COMPUTES, r"_ctypes\.(_SimpleCData\.\w+|byref|sizeof)"),
    (Deed.GETS, r"_thread\.get_(native_id|ident)"),
    (Deed.GETS, r"(posix|nt)\.(getpid|getcwd|cpu_count)|sys\.getrecursionlimit"),
    # The exact numbers of SymPy and mpmath.
    (Deed.COMPUTES, r"gmpy2\.(gmpy2\.)?(mp[zq]\.\w+|_mpmath_\w+|bit_\w+|gcd|lcm|isqrt\w*|fac|num_digits)"),
    (Deed.EXTENSION, r"_ctypes\..*"),
    # Operators reach the dispatcher, where they are logged.
    (Deed.COMPUTES, rf"({_TENSOR}|torch\.(_nn|_linalg|_fft|_special|_sparse|_nested|tensortype))\.\w+"),
    (Deed.COMPUTES, r"torch\.(Size|device|dtype|finfo|iinfo"
                    r"|return_types\.\w+|_FunctionBase|DispatchKeySet)\.\w+"),
    (Deed.COMPUTES, r"torch\.((\w+Tensor|_LegacyVariableBase)\.__new__|_infer_size|_scatter"
                    r"|_gather|_group_tensors_by\w+|_from_dlpack|(Module|Parameter|Buffer)Dict\.\w+)"),
    (Deed.COMPUTES, r"torch\.(ScriptModule\.\w*(attr|method)|StorageBase\.(nbytes|size|__len__))"),
    (Deed.NOTHING, rf"{_STREAMS}\.\w+|torch\._(cuda|accelerator)_\w*(Stream\w*|Device(Index|Count)?)"),
    (Deed.NOTHING, r"torch\.(_get_device_properties|_cuda_isInBadFork"
                   r"|_log_api_usage\w+|_nvtx\.\w+|_itt\.\w+)"),
    (Deed.NOTHING, r"torch\.(_distributed_c10d"
                   r"|distributed\.distributed_c10d)\.(ProcessGroup\w*|Work|\w+Op\w*)\.\w+"),
    (Deed.NOTHING, r"torch\._distributed_c10d\.(unbox|_resolve_process_group)"),
    # The key holds these modes, and a call that leaves one changed has a side effect.
    (Deed.NOTHING, r"torch\.\w*(autocast|grad_enabled|inference_mode|sdp_(use|enabled|priority)|tracing)\w*"),
    (Deed.NOTHING, r"torch\.(\w*(torch_function|torch_dispatch"
                   r"|dispatch_stack|function_stack|_dispatch_)\w*)"),
    (Deed.NOTHING, r"torch\.(_InferenceMode|_?Disable\w+|\w+DispatchKeyGuard|_Auto\w+|_Restore\w+)\.\w+"),
    (Deed.NOTHING, r"torch\.(_functorch\.\w+|_are_functorch_\w+|_dynamo\.eval_frame\.\w+|_profiler\..*)"),
    (Deed.COMPUTES, r"torch\.[\w.]+\.__(eq|ne|hash|int|index|repr|str)__"),  # Mostly of enumerations.
    (Deed.COMPUTES, r"torch\.(_can_use_\w+_attention|_SDPAParams\.\w+)"),
    (Deed.NOTHING, r"torch\.(_autograd\._(push|pop|top)_\w+"
                   r"|_current_(graph_task_id|autograd_node)|_cuda_sleep)"),
    (Deed.UNKNOWN, r"torch\.\w*(Stats|MemoryInfo)"),
    (Deed.SETS, r"torch\.(\w*_)?set_\w+"),
    (Deed.GETS, r"torch\.(\w+\.)?(_(cuda|accelerator|jit|mps|xpu))?_?(get|is|has|can)[A-Z_]\w+"),
)  # fmt: skip


def name_of(function: Any, args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Its full name, and the arguments with the object that it is bound to before them."""
    kind, name = type(function), function.__name__
    owner = getattr(function, "__objclass__", None)
    bound = getattr(function, "__self__", None)
    if name == "__new__":  # It is bound to the class that defines it, and is given the class to make.
        owner = bound
    elif kind is types.MethodWrapperType or not (owner or _is_unbound(bound)):
        owner = owner or native_base(bound if issubclass(type(bound), type) else type(bound))
        args = (bound, *args)
    elif owner is None:
        module, qualified = function.__module__ or getattr(bound, "__name__", None), function.__qualname__
        if bound is not None and not isinstance(bound, types.ModuleType):  # pybind11 knows no class's name.
            is_method = args and hasattr(native_base(type(args[0])), name)
            return method_name(type(args[0]), name) if is_method else _joined(module, name), args
        static = "builtins" if hasattr(builtins, qualified.partition(".")[0]) else "torch"
        return _joined(module or static, qualified), args
    return method_name(owner, name), args


def method_name(kind: Any, name: str) -> str:
    base = native_base(kind)
    return _joined(base.__module__, f"{base.__name__}.{name}")


def _joined(module: object, name: str) -> str:
    return f"{module}.{name}".replace("torch._C.", "torch.", 1)


@cache
def deed_of(name: str) -> Deed:
    found = next((deed for deed, pattern in _RULES if re.fullmatch(pattern, name)), None)
    return found or (Deed.UNKNOWN if is_library(name) else Deed.EXTENSION)


def _is_unbound(bound: object) -> bool:
    kind = type(bound)
    return (
        bound is None
        or kind is types.ModuleType
        or kind.__name__.startswith(("PyCapsule", "pybind11_detail"))
    )
