"""Starts an unmodified TabbyAPI whose generators draft from a sidecar.

python -m dspark.engines.exllamav3.tabby CHECKOUT --sidecar ENDPOINT [TabbyAPI's own arguments]
"""

import argparse
import json
import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ...protocol.endpoints import DEFAULT_ENDPOINT
from ..log.schema import MAX_DRAFTS
from ..lookup import DEFAULT_DRAFTS
from .entry import with_sidecar
from .options import Options

_BACKEND = "backends.exllamav3.model"


def main() -> None:
    parser = _parser()
    arguments, for_tabby = parser.parse_known_args()
    checkout = arguments.checkout.expanduser().resolve()
    if not (checkout / "main.py").is_file() or not (checkout / "backends" / "exllamav3").is_dir():
        parser.error(f"{checkout} is not a TabbyAPI checkout: it needs main.py and backends/exllamav3")
    os.chdir(checkout)  # TabbyAPI finds its config and models from there
    try:
        given = json.loads(arguments.sidecar_options)
        if not isinstance(given, dict):
            raise ValueError("--sidecar-options must be a JSON object")
        sidecar = {"endpoint": DEFAULT_ENDPOINT} | given
        sidecar["endpoint"] = arguments.sidecar or sidecar["endpoint"]
        Options.parse(sidecar).connect().close()  # so that a mistake shows before a model has loaded
    except json.JSONDecodeError as error:
        parser.error(f"--sidecar-options is not JSON: {error}")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    sys.path.insert(0, str(checkout))
    sys.argv[1:] = for_tabby
    _show_log()
    tabby = _module("main", "entrypoint", "entrypoint_async")
    serve = tabby.entrypoint_async

    async def serve_with_sidecar() -> None:
        # The backend imports torch, which must wait until TabbyAPI has chosen its allocator.
        backend = _module(_BACKEND, "AsyncGenerator", "Cache", "ExllamaV3Container")
        _refuse_own_drafts(backend.ExllamaV3Container)
        _join(backend, sidecar, arguments.sidecar_drafts)
        await serve()

    tabby.entrypoint_async = serve_with_sidecar
    tabby.entrypoint()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__spec__.name}",
        description="Start TabbyAPI with drafts from a sidecar. Other arguments go to TabbyAPI.",
        allow_abbrev=False,
    )
    parser.add_argument("checkout", type=Path, help="TabbyAPI's folder")
    parser.add_argument("--sidecar", metavar="ENDPOINT", help=f"by default {DEFAULT_ENDPOINT}")
    parser.add_argument("--sidecar-options", default="{}", metavar="JSON", help='such as {"lookup": true}')
    parser.add_argument(
        "--sidecar-drafts",
        type=int,
        choices=range(1, MAX_DRAFTS + 1),
        metavar="N",
        help=f"the most drafts in a round; by default a block, or {DEFAULT_DRAFTS} for a recurrent model",
    )
    return parser


def _refuse_own_drafts(container: Any) -> None:
    """A container reads its settings when it is created, and its weights only later."""
    create = container.create

    async def create_checked(*arguments: Any, **settings: Any) -> Any:
        made = await create(*arguments, **settings)
        if getattr(made, "use_draft_model", False) or getattr(made, "ngram_match_min", 0):
            raise ValueError(
                "the sidecar is this model's drafter: in TabbyAPI's draft_model settings, "
                "set draft_mode to disabled"
            )
        return made

    container.create = staticmethod(create_checked)


def _join(backend: Any, sidecar: dict[str, Any], drafts: int | None) -> None:
    make_cache, make_generator = backend.Cache, backend.AsyncGenerator
    earlier: WeakSet[Any] = WeakSet()  # an unloaded model's generator may hold gigabytes of host caches

    def cache(model: Any, **settings: Any) -> Any:
        if model.caps.get("recurrent_states") and not sidecar.get("shadow"):
            settings["max_history"] = drafts or DEFAULT_DRAFTS
        return make_cache(model, **settings)

    def generator(**settings: Any) -> Any:
        while earlier:  # TabbyAPI replaces a failed generator without closing it, and its port must be free
            earlier.pop().close()
        made = with_sidecar(make_generator, sidecar=sidecar, **settings | {"num_draft_tokens": drafts})
        earlier.add(made.generator.draft_model)
        return made

    backend.Cache, backend.AsyncGenerator = cache, generator


def _module(name: str, *members: str) -> Any:
    module = import_module(name)
    if missing := [member for member in members if not hasattr(module, member)]:
        sys.exit(f"this TabbyAPI cannot be given a sidecar: its module {name} lacks {', '.join(missing)}")
    return module


def _show_log() -> None:
    """TabbyAPI logs through loguru, and leaves the standard library's loggers silent."""
    handler, logger = logging.StreamHandler(), logging.getLogger("dspark")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


if __name__ == "__main__":
    main()
