import os
from contextlib import ExitStack
from functools import cache

import pytest
from support import zoo

import mqtui
from mqtui.runtimes.loader_probe import LoaderProbe


@pytest.fixture(scope="session")
def vllm_python():
    if "MQTUI_VLLM_PYTHON" not in os.environ:
        pytest.skip("needs MQTUI_VLLM_PYTHON: see .ci/install-vllm")
    return os.environ["MQTUI_VLLM_PYTHON"]


@pytest.fixture(scope="session")
def vllm(vllm_python):
    """vLLM's own loader on a mocked GPU of the given capability."""
    with ExitStack() as stack:
        yield cache(lambda gpu: stack.enter_context(LoaderProbe(vllm_python, "vllm", gpu)))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The matrix's tiny model of a family, opened."""

    @cache
    def opened(name, **sizes):
        return mqtui.open_checkpoint(zoo.save(name, tmp_path_factory.mktemp(name), sizes=sizes))

    return opened
