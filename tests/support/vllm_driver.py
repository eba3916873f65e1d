"""Runs one engine in vLLM's own environment. A test steps it through JSON lines on stdin and stdout."""

import json
import os
import pickle
import sys
from unittest.mock import patch


class Driver:
    def __init__(self):
        self.passes = []  # what vLLM gave the plugin, since the last step

    def start(self, verify_curve=None, **arguments):
        """`verify_curve` is milliseconds by rows, for adaptive verification, which cannot profile a CPU."""
        from support import vllm_cpu

        vllm_cpu.prepare()
        if verify_curve:
            vllm_cpu.allow_adaptive_verification()
        from vllm import LLM

        self.engine = LLM(**vllm_cpu.ENGINE_ARGUMENTS | arguments).llm_engine
        self.core = self.engine.engine_core.engine_core
        self.worker = self.core.model_executor.driver_worker
        self.speculator = self.worker.model_runner.speculator
        if self.speculator:
            self._record_calls()
        if verify_curve:
            self.worker.model_runner.adaptive_verification.set_cost_curves([(1, 0.0)], verify_curve)
        return {
            "scheduler": type(self.core.scheduler).__name__,
            "num_speculative_tokens": self.engine.vllm_config.num_speculative_tokens,
            "modules": sorted(name for name in sys.modules if name.startswith("dspark")),
        }

    def configure(self, **arguments):
        """Builds a config but no engine, and reads it as a worker in another process would."""
        from vllm import EngineArgs

        config = pickle.loads(pickle.dumps(EngineArgs(**arguments).create_engine_config()))
        from dspark.engines.vllm.config import read_plan

        spec = config.speculative_config
        return {
            "layers": read_plan(spec).layers,
            "num_drafts": read_plan(spec).num_drafts,
            "method": spec.method,
            "wants_embedding": spec.uses_target_hidden_states,
            "compiled_layers": spec.compile_factors()["aux_hidden_state_layer_ids"],
            "target_is_changed": hasattr(config.model_config.hf_config, "eagle_aux_hidden_state_layer_ids"),
        }

    def windows(self, **arguments):
        """The drafter's as the target is told it, and the rows that the plugin then trusts."""
        from vllm import EngineArgs

        spec = EngineArgs(**arguments).create_engine_config().speculative_config
        from dspark.engines.vllm.config import read_plan

        return spec.draft_model_config.hf_config.sliding_window, read_plan(spec).true_rows

    def pose_as(self, version, **arguments):
        """Selects the method anew, under another version number."""
        import vllm

        from dspark.engines.vllm import entry

        vars(entry).pop("SidecarConfig", None)
        with patch.object(vllm, "__version__", version):
            return self.configure(**arguments)

    def warm_up(self):
        """What a GPU worker does before it serves, and an eager CPU one leaves out."""
        from vllm.v1.worker.gpu.warmup import _warmup_kernels

        worker = self.worker
        worker.model_runner._dummy_run(8)
        # Without its grammar, whose kernel Triton cannot interpret.
        _warmup_kernels(worker.model_runner, worker.execute_model, lambda _: worker.sample_tokens(None), True)

    def add(self, name, prompt, **sampling):
        from vllm import SamplingParams

        self.engine.add_request(name, {"prompt_token_ids": prompt}, SamplingParams(**sampling))

    def step(self):
        outputs = self.engine.step()
        passes, self.passes = self.passes, []
        return {
            "tokens": {output.request_id: list(output.outputs[0].token_ids) for output in outputs},
            "cached": {output.request_id: output.num_cached_tokens for output in outputs},
            "preempted": [
                name for name, each in self.core.scheduler.requests.items() if each.num_preemptions
            ],
            "passes": passes,
            "busy": self.engine.has_unfinished_requests() or bool(self.core.batch_queue),
        }

    def rounds(self):
        return self.speculator.proposer.asker.tally.rounds

    def stop(self):
        self.engine.engine_core.shutdown()

    def _record_calls(self):
        from support.vllm_passes import record_pass

        proposer = self.speculator.proposer
        propose, finish = proposer.propose, proposer.finish

        def recording_propose(target, **options):
            ids = propose(target, **options)
            self.passes.append(record_pass(target) | options | {"drafts": ids.tolist()})
            if self.speculator.enable_adaptive_verification:
                confidences = self.speculator.draft_token_confidence_probs[: len(ids)]
                self.passes[-1]["confidences"] = confidences.tolist()
                self.passes[-1]["host_edges"] = target.batch.query_start_loc_np.tolist()
            return ids

        def recording_finish(request_ids):
            self.passes.append({"finished": sorted(request_ids)})
            finish(request_ids)

        proposer.propose, proposer.finish = recording_propose, recording_finish


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    driver = Driver()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(driver, method)(**arguments)}
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
