"""Lets vLLM's official CUDA wheel run on a CPU, slowly. Only compiled attention and log1p are replaced.

Its scheduler, model runner, sampler and speculative interface are its own, with Triton interpreted.
"""

import torch

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "CUDA_VISIBLE_DEVICES": "",
    # Nothing may listen beyond loopback, or report usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # even an eager engine compiles a few helpers
}

ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "compilation_config": {"custom_ops": ["none"]},
}


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """The caches are [blocks, kv_heads, block_size, head_size]. A negative slot is padding."""
    rows = (slot_mapping >= 0).nonzero()[:, 0]
    slots, block_size = slot_mapping[rows], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[rows]
    value_cache[slots // block_size, :, slots % block_size] = value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    edges, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for start, stop, length, blocks in zip(edges, edges[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // block_size)]
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        visible = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def prepare():
    install()
    allow_async_scheduling()


def install():
    import triton.language as tl
    from triton.language.extra import libdevice
    from vllm import _cpu_ops

    libdevice.log1p = lambda x: tl.log(1 + x)  # for sampled drafts; the interpreter has no libdevice
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: torch.empty(0)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def allow_async_scheduling():
    """It is the default on GPUs. The CPU platform turns it off, only because it gains nothing there."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_choice(vllm_config):
        choice = vllm_config.scheduler_config.async_scheduling
        update(vllm_config)
        vllm_config.scheduler_config.async_scheduling = choice

    CpuPlatform.check_and_update_config = staticmethod(keep_choice)


def allow_adaptive_verification():
    """It asks for CUDA graphs only to time them, and for attention that reads the device's row counts."""
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification

    VllmConfig._validate_adaptive_verification = lambda self: None
    CPUAttentionBackend.supports_device_cpu_query_lens_mismatch = classmethod(lambda cls: True)
    adaptive_verification.get_varlen_cudagraph_unsupported_backend = lambda *_, **__: None
    model_runner.resolve_adaptive_cudagraph_mode = lambda mode, **_: mode
    model_runner.GPUModelRunner.profile_adaptive_verification = lambda self: None
