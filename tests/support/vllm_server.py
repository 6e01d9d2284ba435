"""`vllm_server.py CAPABILITY serve ...` is `vllm serve ...` on the probe's mocked GPU, in vLLM's interpreter.

The parser, API server, scheduler, model runner, loader and choice of kernels are vLLM's. Its CPU worker runs
the model, with the probe's stand-ins for compiled kernels and two more for the paged KV cache.
"""

import sys

import torch
import xgrammar  # noqa: F401 - the server needs the real one, which must not see the mocked `cuda` package
from probe.vllm_forward import attend
from probe.vllm_platform import mock_gpu


def write_cache(key, value, key_cache, value_cache, slots, *_):
    rows = (slots >= 0).nonzero()[:, 0]
    for new, cache in ((key, key_cache), (value, value_cache)):  # a cache is [blocks, heads, tokens, size]
        cache[slots[rows] // cache.shape[2], :, slots[rows] % cache.shape[2]] = new[rows]


def paged_attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_
):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])].long()
        key, value = (
            cache[blocks].transpose(1, 2).flatten(0, 1)[:length] for cache in (key_cache, value_cache)
        )
        output[start:end] = attend(query[start:end], key, value, scale)


def use_cpu_worker(config):
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    config.compilation_config.custom_ops = ["none", "+quant_fp8"]
    config.scheduler_config.async_scheduling = config.kernel_config.enable_jit_warmup = False
    config.cache_config.kv_cache_memory_bytes = 16 << 20


def main():
    mock_gpu(float(sys.argv.pop(1)))
    import vllm.v1.worker.cpu.shm  # vLLM's own stand-ins for streams, events and pinned memory
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.entrypoints.cli.main import main as run_vllm
    from vllm.v1.attention.backends import cpu_attn

    platform = type(vllm.platforms.current_platform)
    platform.dist_backend = "gloo"
    for name, answer in {
        "check_and_update_config": use_cpu_worker,
        "get_attn_backend_cls": lambda *_, **__: f"{cpu_attn.__name__}.CPUAttentionBackend",
        "get_default_ir_op_priority": lambda _: IrOpPriorityConfig.with_default(["native"]),
        "get_current_memory_usage": lambda *_: 0,
        "support_static_graph_mode": lambda: False,
    }.items():
        setattr(platform, name, staticmethod(answer))
    torch.accelerator.reset_peak_memory_stats = lambda *_: None
    vllm.utils.torch_utils._current_stream_tls.value = torch.cuda.Stream()
    torch.cuda.memory.get_allocator_backend = lambda: "none"
    torch.ops._C.init_cpu_memory_env = torch.ops._C.get_scheduler_metadata = lambda *_: None
    torch.ops._C.cpu_attn_reshape_and_cache = write_cache
    vllm._cpu_ops.cpu_attention_with_kv_cache = paged_attention
    cpu_attn._get_attn_isa = lambda *_: "vec"
    run_vllm()


if __name__ == "__main__":
    main()
