"""Turns what vLLM gives the plugin into JSON, and back. The taps are left out, and made up on replay."""

from types import SimpleNamespace

import numpy as np
import torch

from dspark.engines.vllm.rows import Pass

_ON_HOST = (
    "query_start_loc_np",
    "num_scheduled_tokens",
    "num_draft_tokens_per_req",
    "prefill_len_np",
    "num_computed_prefill_tokens_np",
)
_ON_DEVICE = {"idx_mapping": torch.int64, "seq_lens": torch.int32}
_SAMPLED = {"num_sampled": torch.int32, "num_rejected": torch.int32, "last_sampled": torch.int64}
_FOR_TAPS = ("input_ids", "positions")  # the plugin reads neither


def record_pass(target):
    values = {name: getattr(target.batch, name) for name in (*_ON_HOST, *_ON_DEVICE, *_FOR_TAPS)}
    values["query_start_loc_np"] = target.batch.query_start_loc  # exact under adaptive verification too
    values |= {name: getattr(target, name) for name in _SAMPLED}
    listed = {name: None if value is None else value.tolist() for name, value in values.items()}
    return {"req_ids": list(target.batch.req_ids), **listed}


def made_up_tap(tokens, positions, layer, hidden):
    """[rows, hidden]. It differs by token, position and layer, and every float format holds it exactly."""
    tokens, positions = np.asarray(tokens), np.asarray(positions)
    columns = [tokens % 256, tokens // 256, positions, np.full_like(tokens, layer)]
    return np.stack(columns, axis=1).astype(np.float32).repeat(hidden // len(columns), axis=1)


def replay_pass(record, layers, hidden, *, dtype=torch.float32, device="cpu", padding=0):
    """`padding` adds rows and requests of garbage, as a batch that is padded for a CUDA graph has."""
    host = {name: None if record[name] is None else np.array(record[name], np.int32) for name in _ON_HOST}
    host["query_start_loc_np"] = np.pad(host["query_start_loc_np"], (0, padding), "edge")
    padded = record | {"seq_lens": record["seq_lens"] + [0] * padding}

    def tensors(dtypes):
        return {
            name: torch.tensor(padded[name], dtype=dtype, device=device) for name, dtype in dtypes.items()
        }

    batch = SimpleNamespace(
        req_ids=record["req_ids"], num_reqs=len(record["req_ids"]), **host, **tensors(_ON_DEVICE)
    )
    batch.query_start_loc = torch.tensor(batch.query_start_loc_np, device=device)
    taps = [made_up_tap(record["input_ids"], record["positions"], layer, hidden) for layer in layers]
    taps = [np.pad(tap, ((0, padding), (0, 0)), constant_values=np.nan) for tap in taps]
    return Pass(
        batch=batch, taps=[torch.from_numpy(tap).to(device, dtype) for tap in taps], **tensors(_SAMPLED)
    )
