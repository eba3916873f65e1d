"""`dspark keygen`: a CURVE key pair for a server or a client."""

import json
from pathlib import Path
from typing import Annotated

import typer


def command(
    name: Annotated[Path, typer.Argument(help="Writes NAME.key (public) and NAME.key_secret (owner only).")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the two paths as JSON.")] = False,
) -> None:
    """Make a key pair, for serving beyond one host."""
    from ...protocol.keys import write_key_pair

    name = name.expanduser()
    if name.is_dir():
        raise ValueError(f"{name} is a folder; add a name for the pair, as in {name / 'server'}")
    public, secret = write_key_pair(name.with_suffix("") if name.suffix in (".key", ".key_secret") else name)
    if as_json:
        print(json.dumps({"public": str(public), "secret": str(secret)}))
    else:
        print(f"{public}: the public key; copy it to the other side")
        print(f"{secret}: the secret key; keep it on this host")
