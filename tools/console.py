"""The console for anything that quotes a checkpoint, a log, a peer or a path."""

from typing import Any

from rich.console import Console
from rich.text import Text

from ..protocol.text import harmless


class PlainConsole(Console):
    """Shows strings as they are: no markup, no emoji names and no escape codes. Style with `style=`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(harmless(text), **options)
