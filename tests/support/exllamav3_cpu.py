"""Lets the released exllamav3 run a Llama on a CPU. `install` changes the whole process.

Its generator, jobs, page table, cache, samplers, tokenizer, configs, models and blocks stay its own.
The loader, the modules that launch kernels, and four functions of its extension become float32 torch.
"""

import os
import sys
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

PAGE = 256
CPU = torch.device("cpu")


class Extension:
    """Any other function can be named, as imports do, but not called."""

    exl3_moe_cpu_core_order = staticmethod(lambda *_: ([0], 1))
    exl3_moe_cpu_set_memops = staticmethod(lambda *_: None)

    def __getattr__(self, name):
        def absent(*_, **__):
            raise NotImplementedError(f"exllamav3_ext.{name} has no stand-in")

        return False if name.isupper() else absent

    @staticmethod
    def generator_stage_decode(arena, width, tables, positions, offsets, batch_ids, texts, pages, places):
        count = len(tables)
        rows = arena[: count * width].view(count, width).zero_()
        for row, table in zip(rows, tables, strict=True):
            row[: table.numel()] = table[0, :width]
        arena[count * width :][:count] = torch.tensor(positions)
        assert not offsets, "M-RoPE has no stand-in"
        for row, text in enumerate(texts):
            batch_ids[row, 0] = pages[row][0, places[row]] = text[0, positions[row]]

    @staticmethod
    def count_match_tensor(first, second, most):
        length = min(most, first.numel(), second.shape[1])
        return int((first[0, :length] == second[0, :length]).cumprod(0).sum())

    @staticmethod
    def cache_rotate(pages, order, spare):
        for target, source in order.view(-1, 2).tolist():
            (spare if target < 0 else pages[target]).copy_(spare if source < 0 else pages[source])

    @staticmethod
    def partial_strings_match(text, offsets, strings):
        """Where the first of the strings starts; -2 if the text ends inside one, and -1 if there is none."""
        text, edges = bytes(text).decode("utf-32-le"), np.frombuffer(offsets, np.int32)
        wanted = [each.tobytes().decode("utf-32-le") for each in np.split(strings, edges[1:-1])]
        for start in range(len(text)):
            if any(text.startswith(each, start) for each in wanted):
                return start
            if any(each.startswith(text[start:]) for each in wanted):
                return -2
        return -1


def install():
    os.environ["EXL3_FUSED_SAMPLER"] = "0"
    sys.modules["exllamav3.ext"] = ModuleType("exllamav3.ext")
    sys.modules["exllamav3.ext"].exllamav3_ext = Extension()
    torch.empty, torch.zeros = _unpinned(torch.empty), _unpinned(torch.zeros)
    torch.cuda.current_stream = lambda *_: SimpleNamespace(synchronize=lambda: None)
    torch.cuda.synchronize = lambda *_: None
    from exllamav3 import Model, modules

    Model.load_gen, Model.unload = _load, lambda _: None
    modules.Embedding.forward = lambda self, ids, *_, **__: self.stored[ids]
    modules.Linear.forward = lambda self, x, *_, **__: functional.linear(x, self.stored)
    modules.RMSNorm.forward, modules.GatedMLP.forward, modules.Attention.forward = _norm, _mlp, _attend


def _unpinned(make):
    return wraps(make)(lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords))


def _load(model, callback=None, **_):
    tensors = load_file(Path(model.config.directory, "model.safetensors"))
    tensors = {name.removesuffix(".weight"): tensor.float() for name, tensor in tensors.items()}
    for module in model:
        module.device = CPU
        module.stored = tensors.get(module.key, tensors.get(getattr(module, "alt_key", None)))
        for layer in getattr(module, "cache_layers", ()):
            layer.k, layer.v, layer.device = torch.zeros(layer.shape), torch.zeros(layer.shape), CPU
    for cache in filter(None, (reference() for reference in model.cache_weakrefs.values())):
        cache.initialized = True
    model.output_device = CPU
    yield from ()


def _norm(self, x, params, out_dtype=None, residual_in=None):
    if residual_in is not None:
        x = residual_in.add_(x)
    return functional.rms_norm(x, x.shape[-1:], self.stored, self.rms_norm_eps)


def _mlp(self, x, params):
    [gate], [up], [down] = self.gates, self.ups, self.downs
    return down.forward(functional.silu(gate.forward(x)) * up.forward(x))


def _attend(self, x, params):
    """Keys and values live in the cache's pages, so a wrong block table or a lost page changes the text."""
    cache, (batch, rows, _), size = params["cache"].layers[self.layer_idx, 0], x.shape, self.head_dim
    q, k, v = (
        each.forward(x).view(batch, rows, -1, size) for each in (self.q_proj, self.k_proj, self.v_proj)
    )
    positions = params["cache_seqlens"][:, None].long() + torch.arange(rows)
    angles = positions[..., None, None] * self.rope_settings.rope_theta ** (-torch.arange(0, size, 2) / size)
    q, k = _rotate(q, angles), _rotate(k, angles)
    keys, values, outputs = cache.k.flatten(0, 1), cache.v.flatten(0, 1), []
    for row, table in enumerate(params["block_table"].long()):
        seen = torch.arange(positions[row, -1] + 1)
        cells = table[seen // PAGE] * PAGE + seen % PAGE
        keys[cells[-rows:]], values[cells[-rows:]] = k[row], v[row]
        parts = (each.transpose(0, 1)[None] for each in (q[row], keys[cells], values[cells]))
        mask = seen <= positions[row, :, None]
        outputs.append(functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True))
    return self.o_proj.forward(torch.cat(outputs).transpose(1, 2).flatten(2))


def _rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
