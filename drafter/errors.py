from ..protocol.text import printable


class CheckpointError(ValueError):
    """A checkpoint can't be found, read or used. The message names the file, key or tensor at fault."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(str(each)) for each in args))  # those names come from a download


class SelfCheckError(ValueError):
    """The fast path disagrees with its reference on this machine. The message names the kernel."""
