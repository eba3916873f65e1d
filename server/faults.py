class DeviceFault(RuntimeError):
    """The drafter failed in a way that leaves its device in doubt. The process should exit."""
