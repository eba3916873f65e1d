"""A request as a user gives it, before any tokenizer has seen it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Prompt:
    """One of `text`, `messages` and `token_ids`. Its settings replace those of the call."""

    text: str = ""  # a user's turn, unless `raw`
    source: str = ""  # the label that logs carry and reports group by
    _: KW_ONLY
    raw: bool = False  # `text` is continued as it stands, with no chat template
    messages: Sequence[Mapping[str, Any]] = ()
    token_ids: Sequence[int] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)  # such as `tools` and `enable_thinking`
    add_special_tokens: bool | None = None  # None: unless the template or the text has put them there
    max_new_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`
    stop_strings: Sequence[str] = ()  # these two add to the call's
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False  # the call's stop ids are left out

    def content(self) -> Any:
        """All that decides its tokens, as JSON, for fingerprints. For a user's turn that is its text."""
        rest = [self.raw, self.messages, self.token_ids, self.template_options]
        is_plain = not any(rest) and self.add_special_tokens is None
        return self.text if is_plain else [self.text, *rest, self.add_special_tokens]
