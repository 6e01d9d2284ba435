"""Loading, compiling and caching, and what the kernels compile to."""

import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba as numba_library
import pytest
import torch

from mqtui_kernels.backends import load_backend
from mqtui_kernels.codec import Codec
from mqtui_kernels.cpu import backend as cpu
from mqtui_kernels.cpu import jit, kernels
from mqtui_kernels.cpu.simd import LANES

BUILD_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kernel_builds.py"


def test_an_unknown_back_end_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="reference, numba, triton"):
        load_backend("cuda")


def test_triton_without_a_gpu_says_so(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA or ROCm GPU"):
        load_backend("triton")


def test_a_move_table_that_lost_the_race_for_the_cache_outlives_its_kernel(numba, make_weight, monkeypatch):
    tables, alive = [], []

    def uncached(search):
        table = search.table()
        tables.append(weakref.ref(table))
        return table

    def launch(*arguments, real=cpu.launch):
        alive.append(tables[-1]() is not None)
        real(*arguments)

    monkeypatch.setattr(cpu, "_move_table", uncached)
    monkeypatch.setattr(cpu, "launch", launch)
    numba.encode(make_weight(16, 64), Codec("int4", "bf16", 32), n_candidates=8)
    assert alive == [True]


def test_threads_that_need_new_kernels_at_once_get_the_right_ones(numba, reference, make_weight):
    codecs = [Codec("int4", "fp32", 48), Codec("int8", "fp32", 48)] * 2
    weight, barrier = make_weight(64, 480), threading.Barrier(len(codecs))

    def encode(codec):
        barrier.wait()
        return numba.encode(weight, codec).quantized.codes

    with ThreadPoolExecutor(len(codecs)) as pool:
        for codec, codes in zip(codecs, pool.map(encode, codecs), strict=True):
            assert codes.equal(reference.encode(weight, codec).quantized.codes)


def test_a_second_process_loads_the_kernel_from_disk(numba, make_weight):
    numba.amax(make_weight())
    script = (
        "import torch; from mqtui_kernels.cpu.backend import NumbaBackend;"
        "print(NumbaBackend().amax(torch.full((4, 4), -3.0).bfloat16()))"
    )
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "data loaded" in output and "data saved" not in output and output.endswith("3.0\n")


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch, suffix):
    def build():
        return jit.build(kernels.amax, "bf16", numba_library.typeof((0, 0, 0))).stats

    monkeypatch.setattr(numba_library.config, "CACHE_DIR", str(tmp_path))
    build()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert build().cache_misses and build().cache_hits


def test_kernels_compile_where_nothing_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(numba_library.core.caching._CacheLocator, "ensure_cache_path", refuse)
    weight, lanes = torch.full((LANES,), -3.0), torch.empty(LANES)
    addresses = weight.data_ptr(), lanes.data_ptr(), LANES
    jit.build(kernels.amax, "fp32", numba_library.typeof(addresses))(addresses)
    assert lanes.max() == 3


def test_kernels_build_vectorised_and_without_spills():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        BUILD_SCRIPT,
        "--json",
        "--formats",
        "nvfp4",
        "--operations",
        "mse",
        "decode",
        "sweep",
    ]
    builds = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    assert {build["target"] for build in builds} == {"cpu", "sm_80", "sm_90", "sm_100", "gfx942"}
    for build in builds:
        if build["target"] == "cpu":
            assert build["vector_instructions"] > build["scalar_instructions"] == 0
        else:
            assert (build["spilled_bytes"], build["access_bits"]) == (0, 128)
