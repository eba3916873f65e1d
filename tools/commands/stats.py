"""`dspark stats`: a running sidecar's counters."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer


def command(
    endpoints: Annotated[
        list[str] | None,
        typer.Argument(
            help="One for each replica, or dns+tcp://NAME:PORT for a pool's.",
            show_default="tcp://127.0.0.1:5599",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each.", min=0.001, max=86400)] = 5.0,
    server_key: Annotated[
        Path | None, typer.Option(envvar="DSPARK_SERVER_KEY", help="The server's public key file, for CURVE.")
    ] = None,
    client_key: Annotated[
        Path | None, typer.Option(envvar="DSPARK_CLIENT_KEY", help="This client's secret key file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each server.")] = False,
) -> None:
    """Show a running sidecar's counters."""
    from ...client.stats import fetch_stats, replicas_of
    from ...protocol.endpoints import DEFAULT_ENDPOINT, Endpoint, parse_endpoint, split_list
    from ...protocol.keys import ClientKeys, read_client_keys

    parsed = [parse_endpoint(text) for text in split_list(endpoints) or [DEFAULT_ENDPOINT]]
    failures = []
    replicas: dict[Endpoint, ClientKeys | None] = {}
    for given, keys in zip(parsed, read_client_keys(server_key, client_key, len(parsed)), strict=True):
        try:
            replicas |= dict.fromkeys(replicas_of(given), keys)
        except OSError as error:
            failures.append(str(error))
    for endpoint, keys in replicas.items():
        try:
            report = fetch_stats(endpoint, keys, timeout)
        except OSError as error:
            failures.append(str(error))
            continue
        if as_json:
            print(json.dumps({"endpoint": str(endpoint), **report["stats"], "info": report["info"]}))
        else:
            _show(str(endpoint), **report)
    if failures:
        raise OSError("; ".join(failures))


def _show(endpoint: str, info: dict[str, Any], stats: dict[str, Any]) -> None:
    from rich.table import Table

    from ..console import PlainConsole

    rows = {
        "drafter": f"{info['family']} {info['identity'][:12]}, for {info['target'] or 'an unnamed target'}",
        "running on": f"{info['device']} ({info['backend']}, {info['dtype']}, KV format {info['kv_format']})",
        "up for": str(timedelta(seconds=round(stats["uptime_seconds"]))),
        **({"state": "draining"} if stats.get("draining") else {}),
        "slots in use": f"{stats['slots_used']} of {stats['slots']}",
        "sessions": f"{stats['sessions']:,}",
        "rounds": _counts(stats["rounds"]),
        "insert-only steps": f"{stats['inserts']:,}",
        "refused messages": _counts(stats["refusals"]),
        "dropped replies": f"{stats['dropped_replies']:,}",
        "expired requests": f"{stats['expired_requests']:,}",
        "reclaimed slots": f"{stats.get('reclaimed_requests', 0):,}",
        **_cache_rows(stats),
        "received": f"{stats['received_bytes'] / 1e6:,.1f} MB",
        "through shared memory": f"{stats.get('shared_bytes', 0) / 1e6:,.1f} MB",
        "step time": _spread(stats["step_seconds"], 1000, " ms"),
        "drafter's time": _spread(stats["replay_seconds"], 1000, " ms"),
        "batch size": _spread(stats["batch_size"], 1, ""),
    }
    table = Table(title=endpoint, title_justify="left", show_header=False)
    for row in rows.items():
        table.add_row(*row)
    PlainConsole().print(table)


def _cache_rows(stats: dict[str, Any]) -> dict[str, str]:
    """Nothing for a sidecar without a pool."""
    if not (total := stats.get("pool_pages")):
        return {}
    mib = stats["pool_page_bytes"] / 2**20
    return {
        "pool in use": f"{(total - stats['pool_pages_free']) * mib:,.1f} of {total * mib:,.1f} MiB",
        "rows cut from requests": f"{stats['cut_rows']:,}",
        "cached pages": f"{stats['cached_pages']:,}, and {stats['evicted_pages']:,} evicted",
        "prefix hits": f"{stats['prefix_hits']:,}, with {stats['restored_rows']:,} rows",
        "prefix misses": f"{stats['prefix_misses']:,}",
    }


def _counts(by_status: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in by_status.items() if count) or "none"


def _spread(summary: dict[str, Any], scale: float, unit: str) -> str:
    if not summary["count"]:
        return "none yet"
    bounds = (f"{rank} at most {summary[rank] * scale:g}{unit}" for rank in ("p50", "p99") if summary[rank])
    return ", ".join([f"mean {summary['mean'] * scale:,.2f}{unit}", *bounds])
