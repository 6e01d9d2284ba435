"""Loading, compiling and caching, and what the kernels compile to."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from llvmlite import binding as llvm

from mqtui_kernels.backends import load_backend
from mqtui_kernels.codec import Codec, NonFiniteError
from mqtui_kernels.cpu import backend, kernels, native
from mqtui_kernels.cpu.simd import LANES
from mqtui_kernels.ggml import GGML_CODECS
from mqtui_kernels.ldlq import Panel

BUILD_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kernel_builds.py"


def test_an_unknown_back_end_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="reference, cpu, triton"):
        load_backend("opencl")


def test_triton_without_a_gpu_says_so(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA or ROCm GPU"):
        load_backend("triton")


def test_a_back_end_answers_to_its_other_name():
    assert [load_backend(name).name for name in ("numba", "torch")] == ["cpu", "reference"]


def test_threads_that_need_new_kernels_at_once_get_the_right_ones(cpu, reference, make_weight):
    codecs = [Codec("int4", "fp32", 48), Codec("int8", "fp32", 48)] * 2
    weight, barrier = make_weight(64, 480), threading.Barrier(len(codecs))

    def encode(codec):
        barrier.wait()
        return cpu.encode(weight, codec).quantized.codes

    with ThreadPoolExecutor(len(codecs)) as pool:
        for codec, codes in zip(codecs, pool.map(encode, codecs), strict=True):
            assert codes.equal(reference.encode(weight, codec).quantized.codes)


def largest_by(kernel):
    weight, lanes = torch.full((LANES,), -3.0), torch.empty(LANES)
    kernel(weight.data_ptr(), lanes.data_ptr(), LANES)
    return lanes.max()


def test_a_kernel_is_loaded_from_disk_without_compiling(cpu, make_weight, monkeypatch):
    cpu.amax(make_weight(dtype=torch.float32))
    monkeypatch.setattr(native, "optimised", None)
    assert largest_by(native.load(kernels.amax, "fp32", (0, 0, 0))) == 3


def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MQTUI_KERNEL_CACHE", str(tmp_path))
    native.load(kernels.amax, "fp32", (0, 0, 0))
    (path,) = tmp_path.iterdir()
    intact, content = path.read_bytes(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert largest_by(native.load(kernels.amax, "fp32", (0, 0, 0))) == 3 and path.read_bytes() == intact


def test_kernels_compile_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MQTUI_KERNEL_CACHE", str(tmp_path / "file" / "cache"))
    assert largest_by(native.load(kernels.amax, "fp32", (0, 0, 0))) == 3


@pytest.mark.parametrize(
    ("triple", "processor"), [("arm64-apple-macosx11.0", "apple-m1"), ("aarch64-linux-gnu", "cortex-a72")]
)
def test_every_kind_of_cpu_kernel_compiles_to_neon_and_needs_only_libc(cpu, monkeypatch, triple, processor):
    launches, weight, tile = {}, torch.ones(16, 256, dtype=torch.float16), torch.ones(1, 16, 16)

    def record(body, variant, *arguments):
        launches[body, variant] = arguments

    monkeypatch.setattr(backend, "launch", record)
    for codec in (GGML_CODECS["Q5_K"], GGML_CODECS["IQ4_XS"], Codec("e2m1", "e4m3", 16)):
        encoded = cpu.encode(weight, codec, n_candidates=2, importance=weight[0].float(), measure=False)
        cpu.decode(encoded.quantized, codec, 256, torch.bfloat16)
    for output_factor in (None, tile):
        cpu.round_panel(Panel("int4", tile, tile, tile, torch.zeros(1, 16).long(), tile, tile, output_factor))
    with suppress(NonFiniteError):  # nothing has filled in the result
        cpu.amax(weight)
    kinds = {body.__name__ for body, _ in launches}
    assert kinds == {"choose_records", "encode", "decode", "amax", "ldlq", "two_sided_ldlq"}

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(native, "_target", lambda: (triple, processor, ""))
    for (body, variant), arguments in launches.items():
        code = native._machine().emit_assembly(native.optimised(body, variant, arguments))
        assert re.search(r"\.4s\b", code), "no vectors of four floats"
        symbols = set(re.findall(r"(?:\bbl\s+|:abs_g3:|:got:)([A-Za-z_]\w*)|(\b_\w+)@GOT", code))
        assert {"".join(name).lstrip("_") for name in symbols} <= {"memcpy", "memset", "bzero"}


@pytest.mark.slow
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
        "ldlq",
        "two-sided",
    ]
    builds = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    assert {build["target"] for build in builds} == {"cpu", "sm_80", "sm_90", "sm_100", "gfx942"}
    for build in builds:
        if build["target"] == "cpu":
            assert build["vector_instructions"] > build["scalar_instructions"] == 0
        else:
            assert build["spilled_bytes"] == 0
            assert build["access_bits"] == 128 or build["operation"] == "two-sided"
