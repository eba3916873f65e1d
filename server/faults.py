from ..protocol.statuses import Status


class Refusal(Exception):
    """Why a message, or one entry, changes nothing. The detail never quotes what the client sent."""

    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class DeviceFault(RuntimeError):
    """The drafter failed in a way that leaves its device in doubt. The process should exit."""
