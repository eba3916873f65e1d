"""`dspark serve`: the sidecar."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ..options import BlockLayout, IgnoreKeys, TapIds, Target, Window, parse_counts

Dtype = StrEnum("Dtype", "float32 bfloat16")
KvFormat = StrEnum("KvFormat", "v4 v41 none")
Backend = StrEnum("Backend", "auto triton exllamav3")
LogLevel = StrEnum("LogLevel", "debug info warning error")
LogFormat = StrEnum("LogFormat", "text json")


def _option(name: str, panel: str, help: str, **settings: Any) -> Any:
    variable = "DSPARK_" + name.split("/")[0].replace("-", "_").upper()
    return typer.Option(f"--{name}", envvar=variable, help=help, rich_help_panel=panel, **settings)


def _shared(name: str, annotation: Any) -> Any:
    """An option that other commands take too, here with its variable."""
    option = get_args(annotation)[1]
    return _option(name, _DRAFTER, option.help, show_default=option.show_default, min=option.min)


_DRAFTER, _NETWORK, _PROCESS = "Drafter", "Network", "Process"


def command(
    checkpoint: Annotated[
        str, typer.Argument(envvar="DSPARK_CHECKPOINT", help="A folder, a hub id, or `demo`.")
    ],
    bind: Annotated[
        list[str] | None,
        _option(
            "bind",
            _NETWORK,
            "tcp://HOST:PORT or ipc://PATH; one, or one for each device.",
            show_default="tcp://127.0.0.1:5599",
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        _option(
            "device",
            _DRAFTER,
            "Several, as in cuda:0,cuda:1, run a replica each.",
            show_default="cuda if there is one, else cpu",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        _option(
            "dtype",
            _DRAFTER,
            "By default bfloat16 on CUDA, and on a CPU float32 with integer EXL3 products. float32 is exact.",
        ),
    ] = None,
    kv_format: Annotated[
        KvFormat | None, _option("kv-format", _DRAFTER, "By default the family's own.")
    ] = None,
    slots: Annotated[int, _option("slots", _DRAFTER, "Requests that can be open at once.", min=1)] = 16,
    batch_sizes: Annotated[
        str | None,
        _option(
            "batch-sizes", _DRAFTER, "Batch sizes to capture.", show_default="1,2,3,4,6,8,12... up to --slots"
        ),
    ] = None,
    depths: Annotated[
        str | None,
        _option("depths", _DRAFTER, "Block depths to serve; by default the trained one and one less."),
    ] = None,
    n_outs: Annotated[
        str | None, _option("n-outs", _DRAFTER, "Draft counts to capture; others are trimmed from the next.")
    ] = None,
    max_model_len: Annotated[
        int | None,
        _option("max-model-len", _DRAFTER, "The target's context limit; by default the config's.", min=1),
    ] = None,
    window: Annotated[int | None, _shared("window", Window)] = None,
    pool_mib: Annotated[
        int | None,
        _option("pool-mib", _DRAFTER, "Memory for pages of context, live and cached.", min=0),
    ] = None,
    pool_share: Annotated[
        float | None,
        _option(
            "pool-share",
            _DRAFTER,
            "Their share of the spare memory, without --pool-mib.",
            min=0,
            max=1,
            show_default="0.8 of a card's, 0.25 of a host's",
        ),
    ] = None,
    target: Annotated[str | None, _shared("target", Target)] = None,
    block_layout: Annotated[str | None, _shared("block-layout", BlockLayout)] = None,
    tap_ids: Annotated[str | None, _shared("tap-ids", TapIds)] = None,
    ignore_keys: Annotated[str | None, _shared("ignore-keys", IgnoreKeys)] = None,
    exl3_backend: Annotated[
        Backend, _option("exl3-backend", _DRAFTER, "EXL3 kernels on CUDA.")
    ] = Backend.auto,
    tune_seconds: Annotated[
        float,
        _option("tune-seconds", _DRAFTER, "Time for tuning launches that this card has yet to try.", min=0),
    ] = 30.0,
    markov_cache_mib: Annotated[
        int, _option("markov-cache-mib", _DRAFTER, "Memory for precomputed Markov rows.", min=0)
    ] = 0,
    calibration: Annotated[
        Path | None, _option("calibration", _DRAFTER, "A file from `dspark calibrate`, for the confidences.")
    ] = None,
    self_check: Annotated[
        bool,
        _option("self-check/--no-self-check", _DRAFTER, "Compare the kernels with their references first."),
    ] = True,
    key: Annotated[Path | None, _option("key", _NETWORK, "This server's secret key file, for CURVE.")] = None,
    allow: Annotated[
        list[Path] | None,
        _option(
            "allow",
            _NETWORK,
            "Allowed clients' public keys: a file or a folder, read again when it changes. Repeatable.",
        ),
    ] = None,
    insecure: Annotated[
        bool, _option("insecure", _NETWORK, "Allow a bind beyond this host without keys.")
    ] = False,
    idle_timeout: Annotated[
        float,
        _option("idle-timeout", _NETWORK, "Seconds after which an idle request loses its slot."),
    ] = 30.0,
    metrics: Annotated[
        str | None, _option("metrics", _NETWORK, "PORT or HOST:PORT for /metrics, /healthz and /readyz.")
    ] = None,
    threads: Annotated[
        int | None, _option("threads", _PROCESS, "CPU threads for each replica.", min=1)
    ] = None,
    log_level: Annotated[
        LogLevel, _option("log-level", _PROCESS, "Of the log on stderr.", case_sensitive=False)
    ] = LogLevel.info,
    log_format: Annotated[
        LogFormat, _option("log-format", _PROCESS, "json is one object a line.", case_sensitive=False)
    ] = LogFormat.text,
    grace: Annotated[
        float,
        _option("grace", _PROCESS, "The most seconds, after SIGTERM, for clients to move their requests."),
    ] = 20.0,
    exit_with_stdin: Annotated[
        bool, _option("exit-with-stdin", _PROCESS, "Exit when stdin closes, so as never to outlive a parent.")
    ] = False,
    json: Annotated[
        bool, _option("json", _PROCESS, "Print a line of JSON for each replica once it is ready.")
    ] = False,
) -> None:
    """Serve a drafter to inference engines."""
    from ...protocol.endpoints import split_list
    from ...server.process.replica import Settings
    from ...server.process.supervisor import serve

    settings = Settings(
        checkpoint=checkpoint,
        loading={
            "dtype": dtype and dtype.value,
            "kv_format": kv_format and kv_format.value,
            "slots": slots,
            "max_model_len": max_model_len,
            "window": window,
            "pool_mib": pool_mib,
            "pool_share": pool_share,
            "target": target,
            "block_layout": block_layout,
            "tap_ids": tap_ids,
            "ignore_keys": ignore_keys,
            "exl3_backend": exl3_backend.value,
            "tune_seconds": tune_seconds,
            "markov_cache_mib": markov_cache_mib,
        },
        batch_sizes=None if batch_sizes is None else parse_counts(batch_sizes, "--batch-sizes"),
        depths=None if depths is None else parse_counts(depths, "--depths"),
        n_outs=None if n_outs is None else parse_counts(n_outs, "--n-outs"),
        calibration=None if calibration is None else str(calibration),
        self_check=self_check,
        key=None if key is None else str(key),
        allow=[str(path) for path in allow or ()],
        insecure=insecure,
        idle_timeout=idle_timeout,
        grace=grace,
        threads=threads,
        log_level=log_level.value,
        log_format=log_format.value,
        exit_with_stdin=exit_with_stdin,
        json=json,
    )
    raise typer.Exit(serve(settings, split_list(device), split_list(bind), split_list([metrics or ""])))
