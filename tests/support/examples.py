"""Follows a page as a reader would, block by block. docs/testing.md says what stands in for what."""

import asyncio
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event
from types import ModuleType
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch.distributed.run

from graphsafe import cli
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.models import families
from graphsafe.server import lifecycle
from support.models import SMOLLM2, VOCABULARY, save_random
from support.pages import ROOT, blocks_of
from support.scaling import fork_workers
from support.serving import call, eventually

# Each model that the pages name, and the small one that is found there.
STAND_INS = {
    SMOLLM2: "llama",
    "MODEL": "llama",
    "my-model": "llama",
    "small": "llama",
    "ByteDance/Ouro-1.4B": "ouro",
    "Qwen/Qwen3-30B-A3B": "qwen3-moe",
}
_TWO_LAYERS = {'"0-23"': '"0"', '"24-"': '"1-"'}  # That is all that a stand-in has.
_BENCHMARK_SIZES = {
    "timing.WARM_UPS": 0,
    "floor._PROBE_BYTES": 1 << 20,
    "decoding._TIMED_STEPS": 3,
    "decoding._MOST_ROWS": 2,
}
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ADDRESS = r"(?:localhost|127\.0\.0\.1):(\d+)"
_LOOPBACK = "127.0.0.1"


class Reader(ExitStack):
    def __init__(self, folder, checkpoint, monkeypatch, capsys):
        super().__init__()
        self._checkpoint, self._patch, self._capsys = checkpoint, monkeypatch, capsys
        self._ports = {}  # From a port in the page to the one that its server got.
        self._unused = set()  # Files that no command has named yet.
        self._module = None  # The latest Python example.
        monkeypatch.chdir(folder)
        monkeypatch.setattr(families, "_registered", {})
        monkeypatch.setattr(huggingface_hub, "snapshot_download", _refuse_download)
        monkeypatch.setenv("no_proxy", _LOOPBACK)
        monkeypatch.delenv("GRAPHSAFE_API_KEY", raising=False)

    def follow(self, page):
        blocks = list(blocks_of(page))
        for name, variant in STAND_INS.items():
            if name == SMOLLM2 or any(name in block.text for block in blocks):
                Path(name).parent.mkdir(exist_ok=True)
                Path(name).symlink_to(self._checkpoint(variant))
        runners = {
            "python": self._python,
            "sh": self._shell,
            "haproxy": self._haproxy,
            "toml": self._entry_points,
        }
        for block in blocks:
            try:
                if block.title:
                    Path(block.title).write_text(block.text, encoding="utf-8")
                    self._unused.add(block.title)
                else:
                    assert block.language in runners, f"nothing runs a block of {block.language or 'text'}"
                    self._unused -= {it for it in self._unused if _mentions(block.text, it)}
                    runners[block.language](block.text)
            except Exception as error:
                error.add_note(f"In the block at {page.name}:{block.line}")
                raise
        assert not self._unused, f"nothing runs {', '.join(self._unused)}"

    def _python(self, code):
        for real, small in _TWO_LAYERS.items():
            code = code.replace(real, small)
        self._capsys.readouterr()
        self._module = ModuleType("__main__")
        exec(self._readdressed(code), vars(self._module))
        assert "assert" in code or self._capsys.readouterr().out.strip(), "it shows nothing"

    def _entry_points(self, text):
        """Installs them for a package that holds the latest Python example, and has a command use each."""
        ((group, points),) = tomllib.loads(text)["project"]["entry-points"].items()
        (info := Path("site/example-1.dist-info")).mkdir(parents=True)
        (info / "METADATA").write_text("Name: example\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, points.items())]))
        self._patch.syspath_prepend(info.parent.absolute())
        families._registered.clear()
        for family, origin in points.items():
            self._patch.setitem(sys.modules, origin.partition(":")[0], self._module)
            shutil.copytree(SMOLLM2, family)  # For its tokenizer.
            save_random(Path(family), family, **_SIZES)
            self._graphsafe(["generate", "Hi", f"--model={family}"])

    def _shell(self, text):
        programs = {"graphsafe": self._graphsafe, "curl": self._curl, "torchrun": self._torchrun}
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(_after_setup(line).removesuffix("&"), comments=True)
            with self._patch.context() as patch:
                while words and (variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
                    words.pop(0)
                    if variable[1] != "CUDA_VISIBLE_DEVICES":  # All share the one that there may be.
                        patch.setenv(*variable.groups())
                if words:
                    assert words[0] in programs, f"nothing runs {words[0]}"
                    redirected = words[-2:-1] == [">"]
                    self._capsys.readouterr()
                    programs[words[0]](words[1 : -2 if redirected else None])
                    if redirected:
                        Path(words[-1]).write_text(self._capsys.readouterr().out, encoding="utf-8")

    def _graphsafe(self, arguments):
        if {"-tp", "--tensor-parallel-size"} & {*arguments}:
            fork_workers(self._patch)
            arguments = [*arguments, "--device=cpu", "--tensor-parallel-size=2"]
        if arguments[0] in ("generate", "run"):
            arguments = [*arguments, "--max-tokens=8"]
        if arguments[0] == "bench" and "--from" not in arguments:
            self._shrink_benchmarks()
            arguments = [*arguments, "--device=cpu", "--repeats=1"]
        if arguments[0] == "serve":
            self._serve(arguments)
        else:
            assert cli.run(arguments) == 0, self._capsys.readouterr().err

    def _shrink_benchmarks(self):
        config = json.loads(Path(SMOLLM2, "config.json").read_text())
        for name in SHAPES:
            self._patch.setitem(SHAPES, name, config)
        for name, it in WORKLOADS.items():
            self._patch.setitem(WORKLOADS, name, Workload(it.unit, min(it.requests, 2), 8, 12))
        for name, size in _BENCHMARK_SIZES.items():
            self._patch.setattr(f"graphsafe.bench.{name}", size)

    def _serve(self, arguments):
        """The whole command, on a thread, but for the handlers of signals and its settings of the process."""
        bind, listening, stop = lifecycle.bind, Future(), Event()
        asked = []

        def bind_any(host, port):
            asked.append(port)
            return bind(_LOOPBACK, 0)

        async def serve(llm, settings, bound, say):
            async with lifecycle.serving(llm, settings, bound):
                listening.set_result(bound.getsockname()[1])
                await asyncio.to_thread(stop.wait)

        thread = self.enter_context(ThreadPoolExecutor(1))
        self.callback(stop.set)
        with self._patch.context() as patch:
            patch.setattr(lifecycle, "bind", bind_any)
            patch.setattr(lifecycle, "serve", lambda *given: asyncio.run(serve(*given)))
            command = thread.submit(cli.run, arguments)
            wait([listening, command], return_when=FIRST_COMPLETED)
        assert listening.done(), f"it exited with {command.result()}: {self._capsys.readouterr().err}"
        self._ports[asked[0]] = listening.result()
        key = arguments[arguments.index("--api-key") + 1] if "--api-key" in arguments else ""
        _assert_completes(listening.result(), Authorization=f"Bearer {key}")

    def _torchrun(self, arguments):
        job = torch.distributed.run.parse_args(arguments)
        ranks, command = int(job.nnodes) * int(job.nproc_per_node), job.training_script_args
        assert (job.module, job.training_script) == (True, "graphsafe")
        assert command[command.index("-tp") + 1] == str(ranks)
        self._graphsafe(command)

    def _curl(self, arguments):
        if not shutil.which("curl"):
            pytest.skip("needs curl")
        url, *options = map(self._readdressed, arguments)
        address = urlsplit(url if "://" in url else f"//{url}")
        assert address.hostname == _LOOPBACK, "curl's first argument must be one of the page's servers"
        command = ["curl", "--silent", "--show-error", "--fail-with-body", url, *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        assert json.loads(done.stdout)

    def _haproxy(self, config):
        (front,) = re.findall(rf"bind {_ADDRESS}", config)
        with socket.create_server((_LOOPBACK, 0)) as probe:
            port = self._ports[int(front)] = probe.getsockname()[1]
        config = self._readdressed(config)
        (route,) = re.findall(r"httpchk GET (\S+)", config)
        replicas = re.findall(rf"server \w+ {_ADDRESS}", config)
        assert {call((_LOOPBACK, int(it)), route)[0] for it in replicas} == {200}
        if shutil.which("haproxy"):
            Path("haproxy.cfg").write_text(config)
            balancer = self.enter_context(subprocess.Popen(["haproxy", "-db", "-f", "haproxy.cfg"]))
            self.callback(balancer.terminate)
            eventually(lambda: balancer.poll() is not None or _listens(port))
            _assert_completes(port)

    def _readdressed(self, text):
        def actual(address):
            assert int(address[1]) in self._ports, f"the page has started no server at {address[0]}"
            return f"{_LOOPBACK}:{self._ports[int(address[1])]}"

        return re.sub(_ADDRESS, actual, text)


def _after_setup(line):
    """What is left of a line once the part that .ci/run runs is taken away."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    tested = next(it for it in readme if ".venv/bin/pytest" in it)
    setup = tested.partition("pytest")[0].replace("'.[dev]'", ".")
    return "" if line == tested else line.removeprefix(setup)


def _mentions(text, file):
    return file in text or re.search(rf"^(import|from) {Path(file).stem}\b", text, re.MULTILINE)


def _refuse_download(name, **options):
    raise LookupError(f"{name} is not among STAND_INS")


def _listens(port):
    with suppress(OSError), socket.create_connection((_LOOPBACK, port)):
        return True
    return False


def _assert_completes(port, **headers):
    status, body = call((_LOOPBACK, port), "/v1/completions", {"prompt": "Hi", "max_tokens": 2}, **headers)
    assert status == 200, body
