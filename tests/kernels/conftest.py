"""Back ends and formats for the kernel tests, which need only torch, Triton, llvmlite and pytest."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from mqtui_kernels.backends import load_backend
from mqtui_kernels.codec import Codec, nvfp4_global_scale

WIDTH = 256

CODECS = {
    "int4": Codec("int4", "bf16", 32),
    "int4-asymmetric": Codec("int4", "fp16", 64, symmetric=False),
    "int3-asymmetric": Codec("int3", "bf16", 32, symmetric=False),
    "int5-signed": Codec("int5", "fp16", 64, signed_scales=True),
    "int8-asymmetric": Codec("int8", "bf16", 128, symmetric=False),
    "int8-channel": Codec("int8", "fp32", WIDTH, packed=False),
    "fp8-channel": Codec("e4m3", "bf16", WIDTH),
    "fp8-block": Codec("e4m3", "fp32", 64, block_rows=8),
    "nvfp4": Codec("e2m1", "e4m3", 16),
    "mxfp4": Codec("e2m1", "e8m0", 32),
    "mxfp8": Codec("e4m3", "e8m0", 32),
}
COMPILED = ["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


class Proxy:
    """A back end that takes and returns CPU tensors, and whose calls go through `call(method, ...)`."""

    def __init__(self, backend, call):
        self._backend, self._call = backend, call

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._call(getattr(self._backend, name), *args, **kwargs)


def moved(value, device):
    if is_dataclass(value):
        return replace(value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)})
    if isinstance(value, tuple):
        return type(value)(*(moved(part, device) for part in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


@pytest.fixture(scope="session")
def reference():
    return load_backend("reference")


@pytest.fixture(scope="session")
def cpu():
    return load_backend("cpu")


@pytest.fixture(scope="session")
def interpreter():
    """Triton chooses to interpret when it is first imported, so that happens in a process of its own."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            backend = pool.submit(load_backend, "triton").result()
        yield Proxy(backend, lambda method, *args, **kwargs: pool.submit(method, *args, **kwargs).result())


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def call(method, *args, **kwargs):
        result = method(*(moved(a, "cuda") for a in args), **{k: moved(v, "cuda") for k, v in kwargs.items()})
        return moved(result, "cpu")

    return Proxy(load_backend("triton"), call)


@pytest.fixture(params=COMPILED)
def compiled(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["reference", *COMPILED])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=CODECS)
def codec(request):
    return CODECS[request.param]


@pytest.fixture
def make_weight():
    """Heavy-tailed weights whose rows differ in size, as real ones do."""

    def make(rows=16, columns=WIDTH, dtype=torch.bfloat16):
        noise = torch.randn(3, rows, columns, generator=torch.Generator().manual_seed(0))
        return (0.02 * noise[0] * (0.3 * noise[1] + 0.5 * noise[2, :, :1]).exp()).to(dtype)

    return make


@pytest.fixture
def encode(reference):
    """`backend.encode`, with the global scale that NVFP4 needs."""

    def run(backend, weight, codec, **options):
        if codec.scale_type == "e4m3":
            options.setdefault("global_scale", nvfp4_global_scale(reference.amax(weight)))
        return backend.encode(weight, codec, **options)

    return run
