import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from support import tiny, trials, zoo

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
    def opened(name, uneven=False, **sizes):
        return mqtui.open_checkpoint(
            zoo.save(name, tmp_path_factory.mktemp(name), sizes=sizes, uneven=uneven)
        )

    return opened


@pytest.fixture(scope="session")
def exact_int4(family, tmp_path_factory):
    """A chat model whose weights are 4-bit codes times signed scales, and mqtui's int4 output of it.

    Quantizing loses nothing, so the source itself tells what the output must compute.
    """
    root, uneven = tmp_path_factory.mktemp("exact"), Path(family("llama", uneven=True).name)
    weights, generator = tiny.tensors(uneven), torch.Generator().manual_seed(0)
    for name in sorted(name for name in weights if name.endswith("_proj.weight")):
        rows, columns = weights[name].shape
        codes = torch.randint(-7, 8, (rows, columns // 32, 32), generator=generator)
        codes[..., 0] = -8
        sizes, signs = (
            torch.randint(*span, (*codes.shape[:2], 1), generator=generator) for span in ((2, 12), (0, 2))
        )
        weights[name] = (codes * sizes * (2 * signs - 1) / 512).flatten(1).bfloat16()
    source = tiny.rewrite(uneven, root / "source", weights)
    tiny.byte_tokenizer().save_pretrained(source)
    return source, Path(trials.write(mqtui.open_checkpoint(source), trials.USUAL_RECIPES["int4"], root).name)
