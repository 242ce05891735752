import pytest
from support.serving import Served

from graphsafe import LLM


@pytest.fixture(scope="module")
def served(long_talker):
    with Served(LLM(long_talker(), device="cpu")) as server:
        yield server
