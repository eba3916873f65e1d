"""Loads a target into exllamav3, and runs named jobs through a generator."""

import os
from collections import defaultdict
from types import SimpleNamespace

import torch

ON_CPU = os.environ.get("DSPARK_EXLLAMAV3") == "cpu"  # `make test-exllamav3` sets it


def load(folder, tokens=4096):
    from exllamav3 import Cache, Config, Model, Tokenizer

    config = Config.from_directory(str(folder))
    model = Model.from_config(config)
    cache = Cache(model, max_num_tokens=tokens)
    model.load()
    return SimpleNamespace(model=model, cache=cache, tokenizer=Tokenizer.from_config(config))


class Run:
    """`tokens` has each job's answer so far, and `ends` the last result of those that have finished."""

    def __init__(self, generator):
        self.generator, self.jobs, self.ends = generator, {}, {}
        self.tokens, self.margins, self.chunks = defaultdict(list), defaultdict(list), defaultdict(int)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        getattr(self.generator, "close", lambda: None)()

    @property
    def totals(self):
        return self.generator.draft_model.tally.totals()

    def add(self, name, prompt, new_tokens, **settings):
        from exllamav3 import ArgmaxSampler, Job

        settings = {"sampler": ArgmaxSampler(), "identifier": name, "max_new_tokens": new_tokens} | settings
        self.jobs[name] = Job(torch.tensor([prompt]), **settings)
        self.generator.enqueue(self.jobs[name])
        return self

    def step(self):
        for result in self.generator.iterate():
            if result["stage"] == "error":
                raise result["error"]
            name = result["identifier"]
            self.chunks[name] += result["stage"] == "prefill"
            if "token_ids" in result:
                self.tokens[name] += result["token_ids"][0].tolist()
            if "logits" in result:
                self.margins[name] += result["logits"][0].float().topk(2).values.diff().neg()[:, 0].tolist()
            if result["eos"]:
                self.ends[name] = result

    def until(self, name, count):
        while len(self.tokens[name]) < count:
            assert self.generator.num_remaining_jobs()
            self.step()

    def finish(self):
        while self.generator.num_remaining_jobs():
            self.step()
        return self

    def defragment(self):
        """Finishes with a defragmentation, otherwise due after eight uses a page. Returns the pages moved."""
        table = self.generator.pagetable
        table.last_defrag_serial = -8 * table.max_pages
        before = [page.page_index for page in table.all_pages]
        self.finish()
        return sum(page.page_index != index for page, index in zip(table.all_pages, before, strict=True))
