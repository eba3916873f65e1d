"""The decoding loop."""

import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike, fspath
from time import perf_counter
from typing import Any, Self

import torch

from ...client import Client
from ...protocol.arguments import whole_number
from ..costs import CostTable
from ..log.file import AcceptanceLog
from ..log.records import RunRecords
from ..lookup import Lookup
from ..policies import VerifyPolicy
from ..prompt import Prompt
from ..shadow.scoring import Shadow
from ..trace.writer import Trace
from .drafting import Drafting, LiveDrafting, Proposal, ShadowDrafting, shorten, with_lookup
from .loading import load_target, pack_linears
from .request import Request
from .results import Completion, Token
from .sampling import Sampler, Sampling
from .settings import history_rules, warn_of_unapplied_settings
from .stops import Stops, default_stop_ids, id_set, string_tuple
from .target import Target
from .text import TextStream, decode, encode_prompts
from .timing import measure_costs


class Engine:
    """Generates with a causal LM, verifying a sidecar's drafts. Without a `client` it decodes plainly.

    The drafter decides only the speed: the text is the target's own, whatever happens to the sidecar.
    Up to `batch_size` prompts share each drafter call. The target reads them one at a time, and reads a
    prompt `prefill_chunk` tokens at a time. The client stays the caller's to close. Not thread-safe.

    `policy` picks how many drafts to verify, by default all, and `log` takes a line for each round. With a
    `shadow` in place of the client, it decodes plainly and the drafts are only scored.

    With `lookup`, a round may verify a continuation copied from the request's own text. It needs no client.
    A `trace` saves the taps that the sidecar asks for, and the tokens.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        client: Client | None = None,
        batch_size: int = 4,
        prefill_chunk: int = 512,
        policy: VerifyPolicy | None = None,
        log: AcceptanceLog | None = None,
        shadow: Shadow | None = None,
        lookup: bool = False,
        trace: Trace | None = None,
    ) -> None:
        if shadow and (client or log):
            raise ValueError("a shadow has its own client and log, so give the engine neither")
        if shadow and lookup:
            raise ValueError("shadow mode verifies no drafts, and scores lookup unasked")
        if client is None and (policy or log):
            raise ValueError(f"a {'policy' if policy else 'log'} is for live speculation, and needs a client")
        if trace and not (client or shadow):
            raise ValueError("a trace needs a client or a shadow, whose sidecar says which layers to tap")
        self.model, self.tokenizer, self._trace = model, tokenizer, trace
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._prefill_chunk = whole_number("prefill_chunk", prefill_chunk, 1)
        self._target = Target(model)
        warn_of_unapplied_settings(model.generation_config, bool(self._target.rope))
        if client or shadow or lookup:
            self._target.check_speculation()
        name, shape = model.name_or_path or None, self._target.shape
        self._policy, self._is_shadow, self._looks_up = policy, shadow is not None, lookup
        if trace:
            trace.start("transformers", name)
        self._drafting = ShadowDrafting(shadow, shape, name) if shadow else Drafting()
        if client:
            records = RunRecords(log, "live", "transformers", name) if log else None
            self._drafting = LiveDrafting(client, shape, records)

    @property
    def policy(self) -> VerifyPolicy | None:
        """It may change between any two tokens."""
        return self._policy

    @policy.setter
    def policy(self, policy: VerifyPolicy | None) -> None:
        if self._is_shadow:
            raise ValueError("shadow mode verifies no drafts, so it takes no policy")
        self._policy = policy

    @property
    def stop_ids(self) -> frozenset[int]:
        """What ends an answer by default: the generation config's ids and the chat template's end of turn."""
        return default_stop_ids(self.model, self.tokenizer)

    @classmethod
    def load(
        cls,
        target: str | PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Self:
        """Loads a folder or hub id, for inference only. `options` are the constructor's.

        The defaults are CUDA in the checkpoint's dtype if there is a card, and else the CPU in float32.
        """
        model, tokenizer = load_target(fspath(target), device, dtype)
        pack_linears(model)
        return cls(model, tokenizer, **options)

    def generate(
        self,
        prompts: Iterable[str | Sequence[int] | Prompt],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | None = None,
        stop_ids: Iterable[int] | None = None,
        stop_strings: Iterable[str] | None = None,
    ) -> list[Completion]:
        """A completion per prompt, in order. A string is a user's turn; token ids are used as they are.

        A `Prompt` can also hold a conversation, and settings of its own.

        `stop_ids` and `stop_strings` replace the model's own. An answer keeps the token that stopped it.
        """
        tokens = self.stream(
            prompts,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            stop_ids=stop_ids,
            stop_strings=stop_strings,
        )
        completions = {token.prompt_index: token.completion for token in tokens if token.completion}
        return [completions[index] for index in sorted(completions)]

    def stream(
        self,
        prompts: Iterable[str | Sequence[int] | Prompt],
        *,
        max_new_tokens: int = 128,
        sampling: Sampling | None = None,
        stop_ids: Iterable[int] | None = None,
        stop_strings: Iterable[str] | None = None,
    ) -> Iterator[Token]:
        """Like `generate`, but yields each token when it is final. Prompts in a batch interleave."""
        if isinstance(prompts, str):
            raise ValueError("prompts must be a list of prompts, not one string")
        whole_number("max_new_tokens", max_new_tokens, 1)
        sampling, stops = sampling or Sampling(), self._stops(stop_ids, stop_strings)
        given = [_as_prompt(prompt, number) for number, prompt in enumerate(prompts, 1)]
        settings = [self._settings(prompt, max_new_tokens, stops, sampling) for prompt in given]
        return self._run(
            self._new_request(index, token_ids, *settings[index], source=given[index].source)
            for index, token_ids in enumerate(self._encode(given))
        )

    def measure_costs(
        self, *, context: int = 256, repeats: int = 9, sampling: Sampling | None = None
    ) -> CostTable:
        """Times rounds of every verify length on made-up text of about `context` tokens, and logs the table.

        It takes `repeats` rounds of each length. Its `draft_seconds` is None unless a client gave drafts.
        """
        context, repeats = whole_number("context", context, 1), whole_number("repeats", repeats, 1)
        info = self._drafting.info
        if info is None:
            raise ValueError("cannot measure costs until a sidecar has said which layers to tap")
        costs = measure_costs(
            self._target,
            lambda prompt: self._new_request(0, prompt, sys.maxsize, Stops(), sampling or Sampling()),
            self._drafting,
            info,
            context=context,
            repeats=repeats,
            chunk=self._prefill_chunk,
        )
        self.record_costs(costs)
        return costs

    def record_costs(self, costs: CostTable) -> None:
        """Puts a table in the log, if there is one. A report projects the speed-up from it."""
        self._drafting.record_costs(costs)

    def _stops(self, ids: Iterable[int] | None, strings: Iterable[str] | None) -> Stops:
        stop_ids, vocab_size = self.stop_ids if ids is None else id_set(ids), self._target.shape.vocab_size
        if outside := [each for each in stop_ids if not 0 <= each < vocab_size and each not in self.stop_ids]:
            raise ValueError(f"stop id {outside[0]} is outside the target's 0 to {vocab_size - 1}")
        strings = self.model.generation_config.stop_strings if strings is None else strings
        return Stops(stop_ids, string_tuple(strings), self.tokenizer)

    def _settings(
        self, prompt: Prompt, max_new_tokens: int, stops: Stops, sampling: Sampling
    ) -> tuple[int, Stops, Sampling]:
        """The call's, under the prompt's own."""
        if prompt.max_new_tokens is not None:
            max_new_tokens = whole_number("max_new_tokens", prompt.max_new_tokens, 1)
        if prompt.stop_ids or prompt.stop_strings or prompt.ignore_eos:
            ids = [*(() if prompt.ignore_eos else stops.ids), *prompt.stop_ids]
            stops = self._stops(ids, [*stops.strings, *string_tuple(prompt.stop_strings)])
        sampling = replace(sampling, **prompt.sampling) if prompt.sampling else sampling
        if sampling.temperature and sampling.draft_temperature and self._is_shadow:
            raise ValueError("shadow mode scores greedy drafts only, so draft_temperature must be 0")
        return max_new_tokens, stops, sampling

    def _new_request(
        self,
        index: int,
        prompt: list[int],
        max_new_tokens: int,
        stops: Stops,
        sampling: Sampling,
        source: str = "",
    ) -> Request:
        max_new_tokens = min(max_new_tokens, self._target.context_length + 1 - len(prompt))
        rules = history_rules(
            self.model.generation_config,
            prompt,
            max_new_tokens=max_new_tokens,
            stop_ids=stops.ids,
            repetition_penalty=sampling.repetition_penalty,
            device=self.model.device,
        )
        return Request(
            prompt_index=index,
            prompt=prompt,
            source=source,
            max_new_tokens=max_new_tokens,
            stops=stops,
            sampler=Sampler(sampling, rules, prompt, index),
            cache=self._target.new_cache(),
            text=TextStream(self.tokenizer),
            completion=Completion(prompt_tokens=len(prompt)),
            lookup=Lookup(prompt) if self._looks_up else None,
        )

    def _run(self, waiting: Iterator[Request]) -> Iterator[Token]:
        running: list[Request] = []
        try:
            while True:
                while len(running) < self._batch_size and (request := next(waiting, None)):
                    yield from self._prefill(request)
                    if not request.finished:
                        running.append(request)
                        self._drafting.begin(request)
                if not running:
                    return
                asked = zip(running, self._drafting.propose(running), strict=True)
                proposals = [with_lookup(request, each, self._drafting.info) for request, each in asked]
                if self._policy is not None:
                    proposals = shorten(proposals, self._policy)
                for request, proposal in zip(running.copy(), proposals, strict=True):
                    tokens = self._round(request, proposal)
                    if request.finished:
                        running.remove(request)
                        self._release(request)
                    yield from tokens
        finally:
            for request in running:
                self._release(request)

    def _release(self, request: Request) -> None:
        self._drafting.release(request)
        if self._trace:
            self._trace.finish(request.id)

    def _save_pass(self, request: Request, tokens: int) -> None:
        if self._trace and request.taps is not None and (info := self._drafting.info):
            added = request.completion.token_ids[-tokens:]
            self._trace.add(request.id, info, request.first_tap_position, request.taps, added)

    @torch.inference_mode()
    def _prefill(self, request: Request) -> list[Token]:
        started = perf_counter()
        tap_layers, window = self._wanted_taps()
        result = self._target.prefill(request.cache, request.prompt, self._prefill_chunk, tap_layers, window)
        request.extend(result.logits, drafts=())
        request.taps = result.taps
        request.completion.prefill_seconds = perf_counter() - started
        if self._trace and not request.finished:
            self._trace.begin(request.id, request.prompt, request.source)
            self._save_pass(request, 1)
        return self._newest_tokens(request, count=1, accepted=0)

    @torch.inference_mode()
    def _round(self, request: Request, proposal: Proposal) -> list[Token]:
        """Verifies one request's drafts in one pass, and leaves its cache and taps at the last token kept."""
        started, remaining = perf_counter(), request.remaining
        proposal = self._mind_the_rope_switch(request, proposal)
        drafts = proposal.drafts
        # A draft for the last allowed token is judged by the row before it, so it is never read.
        inputs = [request.anchor, *drafts][:remaining]
        tap_layers, _ = self._wanted_taps()
        result = self._target.verify(request.cache, inputs, tap_layers)
        accepted = request.extend(result.logits, drafts, proposal.sources)
        kept = remaining - request.remaining  # each kept input gave one token; the last is the next anchor
        request.cache.commit(len(inputs), kept)
        request.taps = None if result.taps is None else result.taps[:kept]
        request.count_round(proposal.reply, len(drafts), accepted, proposal.origin == "lookup")
        seconds = perf_counter() - started
        request.completion.target_seconds += seconds
        self._drafting.record(request, proposal, accepted, kept, seconds)
        self._save_pass(request, kept)
        return self._newest_tokens(request, kept, accepted)

    def _mind_the_rope_switch(self, request: Request, proposal: Proposal) -> Proposal:
        """Phi reads its text again when it changes RoPE tables. A pass stops short of that position."""
        switch, held = self._target.rope.rereads_at, request.cache.length
        if switch is not None and held < switch:
            return proposal._replace(drafts=proposal.drafts[: switch - held - 1])
        if held == switch:
            request.cache, text = self._target.new_cache(), request.prompt + request.completion.token_ids
            self._target.prefill(request.cache, text[:-1], self._prefill_chunk, (), 0, len(text))
        return proposal

    def _wanted_taps(self) -> tuple[tuple[int, ...], int]:
        """The layers to tap in the next pass, and how many of the latest rows are of use."""
        if (info := self._drafting.info) is None:
            return (), 0
        return info.tap_layers, info.max_model_len if self._trace else info.window

    def _newest_tokens(self, request: Request, count: int, accepted: int) -> list[Token]:
        completion = request.completion
        if request.finished:
            completion.text = decode(self.tokenizer, completion.token_ids)
        tokens = []
        for row, token_id in enumerate(completion.token_ids[-count:]):
            last = request.finished and row == count - 1
            tokens.append(
                Token(
                    prompt_index=request.prompt_index,
                    id=token_id,
                    text=request.text.push(token_id, last=last),
                    drafted=row < accepted,
                    completion=completion if last else None,
                )
            )
        return tokens

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        encoded = encode_prompts(self.tokenizer, prompts, self._target.shape.vocab_size)
        context = self._target.context_length
        for number, token_ids in enumerate(encoded, 1):
            if len(token_ids) > context:
                raise ValueError(
                    f"prompt {number} has {len(token_ids)} tokens, and the target reads {context}"
                )
        return encoded


def _as_prompt(prompt: str | Sequence[int] | Prompt, number: int) -> Prompt:
    if isinstance(prompt, str | Prompt):
        return Prompt(prompt) if isinstance(prompt, str) else prompt
    try:
        token_ids = [operator.index(token_id) for token_id in prompt]
    except TypeError:
        raise ValueError(f"prompt {number} is neither text nor a list of token ids") from None
    if not token_ids:
        raise ValueError(f"prompt {number} is empty")
    return Prompt(token_ids=token_ids)
