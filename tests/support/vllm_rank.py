"""Two tensor-parallel ranks of the plugin, over gloo on loopback. Prints what each of them proposed."""

import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from support.vllm_replay import Recording, play, proposer_for


@torch.inference_mode()  # as vLLM's runner does
def run_rank(rank, endpoint, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    proposer = proposer_for(endpoint, group=dist.group.WORLD)
    passes, proposed = Recording().passes("outage"), []
    for number, record in enumerate(passes[:6]):
        if rank == 0:
            play(proposer, record | {"dummy_run": True})  # would hang or shift the rest if it broadcast
        if number == 4 and rank == 0:
            record = record | {"num_rejected": []}  # the asking rank alone meets an exception
        proposed.append(play(proposer, record))
    rounds = proposer.asker and proposer.asker.tally.rounds
    proposer.close()
    os.write(1, json.dumps({"rank": rank, "proposed": proposed, "rounds": rounds}).encode() + b"\n")


if __name__ == "__main__":
    child = os.fork()  # after the imports, which take most of the time
    run_rank(0 if child else 1, *sys.argv[1:])
    if child:
        os.waitpid(child, 0)
    os._exit(0)
