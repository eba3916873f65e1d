"""exllamav3 1.7's CUDA extension, on the CPU: it insists on what the real kernels check or assume, and
computes what they would, their fp16 inputs and NaN-dropping clamps included."""

import ctypes
import inspect
import os
import sys
from types import SimpleNamespace

import torch
from torch.nn.functional import pad, silu

from dspark.exl3.formats.trellis import check_rate, decode_inner, hadamard

MOST_SLOTS = 256


def exl3_gemm(A, B, C, suh, A_had, svh, force_shape_idx, mcg, mul1, force_num_sms, /):
    assert os.environ.get("EXL3_INT8_GEMV") == "0", "one or two rows would be rounded to int8"
    assert (force_shape_idx, force_num_sms) == (-1, 0)
    rows, k, n = len(A), 16 * B.shape[0], 16 * B.shape[1]
    assert k % 128 == n % 128 == 0
    _expect(B, torch.int16, *B.shape[:3])
    _expect(A, torch.float16, rows, k)
    _expect(A_had, torch.float16, rows, k)
    _expect(C, torch.float32, rows, n)
    _expect(suh, torch.float16, k)
    _expect(svh, torch.float16, n)
    assert A_had.data_ptr() != A.data_ptr() or not rows, "tuning runs the kernel repeatedly on A"
    C.copy_(_layer(A, B, suh, svh, _codebook(mcg, mul1)))
    A_had.fill_(torch.nan)
    return 1


# fmt: off
def exl3_moe_coop(
    x, sel, rw, min_expert, max_expert, Hi,
    g_trellis, g_suh, g_svh, u_trellis, u_suh, u_svh, d_trellis, d_suh, d_svh, g_bias, u_bias, d_bias,
    Kg, Ku, Kd, mcg, mul1, act, act_limit, act_limit2, gated,
    had_g, had_u, gu_g, gu_u, act_out, d_out, ctr, out, sh_out, sh_gate_w, /,
):
    # fmt: on
    (rows, width), top_k = x.shape, sel.shape[1]
    slots, inner, outer = len(had_g), gu_u.shape[1], d_out.shape[1]
    assert rows * top_k <= slots <= MOST_SLOTS
    assert Hi % 128 == inner % 128 == outer % 128 == width % 4 == 0
    assert width <= min(Hi, outer)
    assert (min_expert, act, gated, Kg) == (-1, 0, True, Ku)
    assert (type(act_limit2), act_limit2) == (float, 0)
    assert all(unused is None for unused in (g_bias, u_bias, d_bias, sh_gate_w))
    _expect(x, torch.float16, rows, width)
    _expect(sel, torch.int64, rows, top_k, alignment=8)
    _expect(rw, torch.float16, rows, top_k, alignment=2)
    _expect(out, torch.float32, rows, width)
    _expect(sh_out, torch.float32, rows, width)
    scratch = {had_g: Hi, had_u: Hi, act_out: inner, gu_g: inner, gu_u: inner, d_out: outer}
    for (tensor, size), dtype in zip(scratch.items(), [torch.float16] * 3 + [torch.float32] * 3, strict=True):
        _expect(tensor, dtype, slots, size)
        tensor.fill_(torch.nan)
    _use_counters(ctr, slots * inner // 128, rows * outer // 128 + 2 * slots + 3)

    def project(inputs, expert, tables, bits, k, n):
        for table in tables:
            _expect(table, torch.int64, len(u_trellis), alignment=8)
        trellis, suh, svh = (int(table[expert]) for table in tables)
        trellis = _at(trellis, torch.int16, k // 16, n // 16, round(16 * bits))
        scales = _at(suh, torch.float16, k), _at(svh, torch.float16, n)
        return _layer(inputs, trellis, *scales, _codebook(mcg, mul1))

    total, limit = torch.zeros(rows, outer), torch.tensor(act_limit or torch.inf)
    for expert in sel.unique().tolist():
        assert 0 <= expert < len(u_trellis)
        row, choice = torch.where((sel == expert) & (rw != 0))
        inputs = pad(x[row], (0, Hi - width))
        gate = silu(project(inputs, expert, (g_trellis, g_suh, g_svh), Kg, Hi, inner)).fmin(limit)
        up = project(inputs, expert, (u_trellis, u_suh, u_svh), Ku, Hi, inner).fmax(-limit).fmin(limit)
        result = project(gate * up, expert, (d_trellis, d_suh, d_svh), Kd, inner, outer)
        total.index_add_(0, row, rw[row, choice, None] * result)
    out.copy_(total[:, :width] + sh_out)


def install(monkeypatch, folder, version="1.7.4"):
    """Makes this module the built extension of that version, and gives what stands in for it."""
    from dspark.exl3.backends.exllamav3 import extension as extension_module

    package = SimpleNamespace(version=version, locate_file=lambda path: folder / path)
    extension = SimpleNamespace(exl3_gemm=exl3_gemm, exl3_moe_coop=exl3_moe_coop)
    if version.startswith("1.6."):
        at = list(inspect.signature(exl3_moe_coop).parameters).index("act_limit2")
        extension.exl3_moe_coop = lambda *args: exl3_moe_coop(*args[:at], 0.0, *args[at:])
    monkeypatch.setenv("EXL3_INT8_GEMV", "2")
    monkeypatch.setattr(extension_module, "distribution", lambda name: package)
    monkeypatch.setitem(sys.modules, "exllamav3_ext", extension)
    return extension


def _use_counters(counters, cleared, others):
    """A call needs the first stretch to be zero, and leaves that alone zero."""
    _expect(counters, torch.int32, len(counters))
    assert len(counters) >= cleared + others
    assert not counters[:cleared].any()
    counters[cleared : cleared + others] = 1


def _layer(x, trellis, suh, svh, codebook):
    check_rate(trellis.shape[2] / 16, codebook)
    rotated = hadamard((x * suh).float()).half().float()
    return hadamard(rotated @ decode_inner(trellis, codebook).float()) * svh


def _codebook(mcg, mul1):
    return {(False, False): "3inst", (True, False): "mcg", (False, True): "mul1"}[mcg, mul1]


def _expect(tensor, dtype, *shape, alignment=16):
    assert (tensor.dtype, tensor.shape) == (dtype, shape)
    assert tensor.is_contiguous()
    assert tensor.data_ptr() % alignment == 0


def _at(address, dtype, *shape):
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
