"""Checks what a user put in a dataclass against its annotations."""

from dataclasses import fields
from typing import Any, get_args

import msgspec


def convert_fields(record: Any, place: str = "") -> None:
    """Each field's type is `Annotated`, last with the words for what it must be. `place` follows its name."""
    for field in fields(record):
        value = getattr(record, field.name)
        try:
            plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=float)  # for numpy's numbers
            object.__setattr__(record, field.name, msgspec.convert(plain, field.type))
        except (msgspec.ValidationError, TypeError):
            wanted = get_args(field.type)[-1]
            raise ValueError(f"{field.name}{place} must be {wanted}, not {value!r:.80}") from None
