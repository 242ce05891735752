import functools
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported. It runs the kernels on the CPU.

if "PYTEST_XDIST_WORKER" in os.environ:  # Their threads would only wait for each other's cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--collect-in-capture", action="store_true", help="force a garbage collection inside every capture"
    )


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--collect-in-capture"):
        os.environ["GRAPHSAFE_COLLECT_IN_CAPTURE"] = "1"  # A variable, so that child processes do it too.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on both back ends."""
    return request.param


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in `support.models.VARIANTS`."""
    from support.models import save_variant

    folders = {}

    def folder(name="llama"):
        if name not in folders:
            folders[name] = save_variant(name, tmp_path_factory.mktemp(name))
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A small random checkpoint with a byte-level tokenizer and a chat template."""
    from support.models import save_variant
    from support.tokenizers import byte_tokenizer

    folder = save_variant("llama", tmp_path_factory.mktemp("talker"))
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def long_talker(tmp_path_factory):
    """Any variant, with that tokenizer and a context of 4,096 tokens."""
    from support.models import save_variant
    from support.tokenizers import byte_tokenizer

    @functools.cache
    def folder(name="llama"):
        longer = {} if name == "mamba2" else {"max_position_embeddings": 4096}
        longer = {"block_size": 4096} if name == "huginn" else longer
        saved = save_variant(name, tmp_path_factory.mktemp(f"long-{name}"), **longer)
        byte_tokenizer().save_pretrained(saved)
        return saved

    return folder


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """A checkpoint whose tokenizer, of a kind in `support.tokenizers.KINDS`, has ChatML's control tokens."""
    from support.models import save_variant
    from support.tokenizers import KINDS, with_markup

    @functools.cache
    def folder(kind="bytes"):
        tokenizer, saved = with_markup(KINDS[kind]()), tmp_path_factory.mktemp(f"marked-{kind}")
        save_variant("llama", saved, vocab_size=len(tokenizer), max_position_embeddings=1024)
        tokenizer.save_pretrained(saved)
        return saved

    return folder


@pytest.fixture(scope="session")
def cut(tmp_path_factory):
    from support.models import real_weight_cut

    return real_weight_cut(tmp_path_factory.mktemp("cut"))
