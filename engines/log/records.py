"""What one run of an engine puts in the acceptance log. docs/shadow.md specifies the lines."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from ...client import Draft, ServerInfo
from ..costs import CostTable
from .file import AcceptanceLog

EndReason = Literal["stop", "length", "aborted"]


class RunRecords:
    def __init__(
        self, log: AcceptanceLog, mode: str, engine: str, target: str | None, **details: Any
    ) -> None:
        self._log, self._id = log, secrets.token_hex(4)
        self._facts = {
            "mode": mode,
            "engine": engine,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "target": target,
            "token_ids": log.token_ids,
            **details,
        }
        self._served = dict.fromkeys(("drafter", "block", "calibration", "calibration_biases"))
        self._write("run", **self._facts, **self._served)

    def drafter(self, info: ServerInfo, block: int) -> None:
        self._update(drafter=info.identity, block=block, **_calibration(info))

    def follow(self, info: ServerInfo | None) -> None:
        """After each call: a sidecar may come back with another calibration, which a later fit must undo."""
        if info:
            self._update(**_calibration(info))

    def costs(self, table: CostTable) -> None:
        self._write("costs", **table.as_fields())

    def round(
        self,
        request: str,
        position: int,
        reply: Draft | str,
        *,
        offered: int = 0,
        accepted: int = 0,
        tokens: Sequence[int] = (),
        temperature: float = 0.0,
        seconds: float | None = None,
    ) -> None:
        """`reply` is just a status if no call was made. `tokens` are those that followed the anchor."""
        draft = None if isinstance(reply, str) else reply
        fields: dict[str, Any] = {
            "status": str(draft.status if draft else reply),
            "latency": round(draft.seconds, 6) if draft and draft.seconds else None,
            "confidences": _short(draft.confidences) if draft else [],
            "margins": _short(draft.margins) if draft else [],
            "offered": offered,
            "accepted": accepted,
        }
        if temperature:
            fields["temperature"] = temperature
        if seconds is not None:
            fields["seconds"] = round(seconds, 6)
        if self._log.token_ids:
            fields["drafts"], fields["tokens"] = draft.ids if draft else [], list(tokens)
        self._write("round", request=request, position=position, **fields)

    def end(self, request: str, position: int, reason: EndReason) -> None:
        self._write("end", request=request, position=position, reason=reason)

    def _update(self, **served: Any) -> None:
        if (updated := self._served | served) != self._served:
            self._served = updated
            self._write("run", **self._facts, **updated)

    def _write(self, kind: str, **fields: Any) -> None:
        self._log.write({"type": kind, "run": self._id, **fields})


def _calibration(info: ServerInfo) -> dict[str, Any]:
    return {"calibration": info.calibration, "calibration_biases": info.calibration_biases}


def _short(values: Sequence[float]) -> list[float]:
    """Six digits halve a line, and lose nothing that a report could see."""
    return [float(f"{value:.6g}") for value in values]
