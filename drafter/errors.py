class CheckpointError(ValueError):
    """A checkpoint can't be found, read or used. The message names the file, key or tensor at fault."""


class SelfCheckError(ValueError):
    """The fast path disagrees with its reference on this machine. The message names the kernel."""
