"""Calibration texts: a target's own answers with their taps, from prompts, a trace or a corpus."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from ...drafter.checkpoint.reading import Checkpoint
from ...drafter.checks.real_text import Passage
from ...drafter.model.config import Config
from ...engines.prompt import Prompt
from ...engines.trace.reader import Text, TraceReader, is_trace
from ..prompts import for_greedy_answers, read_prompts
from ..replay.scoring import read_taps

log = logging.getLogger("dspark.quantize")
_Item = TypeVar("_Item")
_ANSWER_TOKENS = 128
_MOST_TOKENS = 1024  # of a text; a longer prompt loses its start
_PROMPTS_AT_ONCE = 16


class Texts(Protocol):
    fingerprint: str  # tells a resumed run whether these are the same texts

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Passage]: ...


def open_texts(path: Path, count: int, checkpoint: Checkpoint, device: torch.device) -> Texts:
    """Checks what it can at once. A target is loaded only when the texts are read."""
    if path.is_dir():
        return _CorpusTexts(path, count, checkpoint.config)
    if is_trace(path):
        return _TracedTexts(path, count, checkpoint.config)
    prompts = _spread(for_greedy_answers(read_prompts(path), keep_length=False), count)
    if checkpoint.target is None:
        raise ValueError("calibrating from prompts needs the model that answers them; name it with --target")
    return _AnsweredPrompts(prompts, checkpoint.config, checkpoint.target, device)


class _CorpusTexts:
    def __init__(self, folder: Path, count: int, config: Config) -> None:
        from ..distillation.corpus import read_corpus

        settings, texts = read_corpus(folder)
        if not set(config.tap_layers) <= set(settings.tap_layers):
            raise ValueError(
                f"{folder} has the taps that enter layers {list(settings.tap_layers)}, and the drafter needs "
                f"{list(config.tap_layers)}; calibrate from prompts instead"
            )
        self._texts = _spread(texts, count)
        self._columns = [settings.tap_layers.index(layer) for layer in config.tap_layers]
        tokens = [text.tokens.tolist() for text in self._texts]
        if texts[0].states.shape[2] != config.hidden_size or max(map(max, tokens)) >= config.vocab_size:
            raise ValueError(f"{folder} was written by {settings.target}, which is not this drafter's target")
        self.fingerprint = _fingerprint(settings.metadata(), tokens)

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Passage]:
        for text in self._texts:
            cut = max(0, len(text.tokens) - _MOST_TOKENS)
            taps = text.states[cut:, self._columns].flatten(1)
            yield Passage(text.tokens[cut:], taps, max(1, text.prompt_length - cut))


class _TracedTexts:
    def __init__(self, path: Path, count: int, config: Config) -> None:
        self._path, self._vocab_size = path, config.vocab_size
        with TraceReader(path) as trace:
            self._columns = trace.columns(config.tap_layers, config.hidden_size, config.vocab_size)
            chosen = set(_spread(range(sum(1 for _ in trace.texts())), count))
            self._texts = [_ending(text) for index, text in enumerate(trace.texts()) if index in chosen]
        if trace.damaged_at is not None:
            log.warning("%s is damaged at byte %d, and was read only that far", path, trace.damaged_at)
        if not self._texts:
            raise ValueError(f"{path} holds no request with an answer of two tokens or more")
        self.fingerprint = _fingerprint(trace.run.describe(), [text.tokens.tolist() for text in self._texts])

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Passage]:
        with TraceReader(self._path) as trace:
            for text in self._texts:
                anchors = torch.from_numpy(text.tokens).long().clamp(0, self._vocab_size - 1)
                taps = read_taps(trace, text, 0, len(text.offsets), self._columns)
                yield Passage(anchors, taps, text.prompt_length)


def _ending(text: Text) -> Text:
    cut = max(text.start, len(text.tokens) - _MOST_TOKENS)
    return Text(text.tokens[cut:].copy(), max(1, text.prompt_length - cut), 0, "", text.offsets[cut:].copy())


class _AnsweredPrompts:
    def __init__(self, prompts: list[Prompt], config: Config, target: str, device: torch.device) -> None:
        self._prompts, self._config, self._target, self._device = prompts, config, target, device
        self.fingerprint = _fingerprint(
            str(Path(target).resolve()) if Path(target).is_dir() else target,
            [each.content() for each in prompts],
        )

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Passage]:
        from ...engines.transformers.loading import load_target
        from ...engines.transformers.stops import default_stop_ids
        from ...engines.transformers.target import Target
        from ...engines.transformers.text import encode_prompts

        model, tokenizer = load_target(self._target, self._device, None)
        target, config = Target(model), self._config
        shape = target.shape
        if (
            shape.hidden_size != config.hidden_size
            or not shape.holds(config.vocab_size)
            or config.target_layers not in (None, shape.layers)
            or max(config.tap_layers) > shape.layers
        ):
            raise ValueError(
                f"{self._target} is not this drafter's target: it has a hidden size of {shape.hidden_size}, "
                f"{shape.vocab_size} tokens and {shape.layers} layers, and the drafter expects "
                f"{config.hidden_size}, {config.vocab_size} and "
                f"{config.target_layers or f'at least {max(config.tap_layers)}'}"
            )
        most = min(_MOST_TOKENS, target.context_length)
        new_tokens, stops = min(_ANSWER_TOKENS, most // 2), sorted(default_stop_ids(model, tokenizer))
        encoded = encode_prompts(tokenizer, self._prompts, shape.vocab_size)
        prompts = sorted((each[new_tokens - most :] for each in encoded), key=len)
        for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
            batch = prompts[start : start + _PROMPTS_AT_ONCE]
            for prompt, answer in zip(batch, _answers(model, batch, new_tokens, stops), strict=True):
                tokens = prompt + answer
                with torch.inference_mode():
                    taps = target.prefill(target.new_cache(), tokens[:-1], most, config.tap_layers, most).taps
                assert taps is not None
                anchors = torch.tensor(tokens).clamp(max=config.vocab_size - 1)  # past it is only padding
                yield Passage(anchors, taps.cpu(), len(prompt))


def _answers(model: Any, prompts: list[list[int]], new_tokens: int, stops: list[int]) -> Iterator[list[int]]:
    """Greedy, each up to its stop token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=new_tokens,
        pad_token_id=0,
        eos_token_id=stops or None,
    )
    for answer in output[:, width:].tolist():
        yield answer[: next((at + 1 for at, token in enumerate(answer) if token in stops), None)]


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Evenly through the whole, since files tend to be sorted by topic or length."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
