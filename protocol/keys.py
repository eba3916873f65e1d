"""CURVE key files, in ZeroMQ's certificate format."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from .reading import MIB, PathLike, failure, read_bytes

_FILE_VERSION = "1"
_MOST_BYTES = MIB
# zmq.auth reads one certificate, and only from a path, but ours may be joined or piped.
# Z85 has no quotes or spaces.
_SETTING = re.compile(
    r"""^[ \t]*(version\b|public-key|secret-key)(?:[ \t]*=[ \t]*["']?([^\s"']*))?""", re.MULTILINE
)


class KeyPair(NamedTuple):
    """Both keys as Z85 text."""

    public: bytes
    secret: bytes

    def __repr__(self) -> str:
        return f"KeyPair(public={self.public!r})"


class ClientKeys(NamedTuple):
    server: bytes
    own: KeyPair


def write_key_pair(stem: Path) -> tuple[Path, Path]:
    """Writes STEM.key and the owner-only STEM.key_secret. It overwrites neither."""
    public_path, secret_path = Path(f"{stem}.key"), Path(f"{stem}.key_secret")
    for path in (public_path, secret_path):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists already; remove it or choose another name")
    public, secret = (key.decode() for key in zmq.curve_keypair())
    body = f'metadata\n    version = "{_FILE_VERSION}"\ncurve\n    public-key = "{public}"\n'
    stem.parent.mkdir(parents=True, exist_ok=True)
    _create(
        secret_path, 0o600, f'# Secret CURVE key: keep it on this host.\n{body}    secret-key = "{secret}"\n'
    )
    _create(public_path, 0o644, f"# Public CURVE key: give it to the other side.\n{body}")
    return public_path, secret_path


def read_key_pair(path: PathLike) -> KeyPair:
    path = Path(path).expanduser()
    secrets = _find_keys(path, "secret-key")
    if len(secrets) != 1:
        raise ValueError(
            f"{path} holds {len(secrets)} secret keys; give one .key_secret from `dspark keygen`"
        )
    [secret] = secrets
    return KeyPair(zmq.curve_public(secret), secret)


def read_public_keys(path: PathLike) -> list[bytes]:
    """Every public key of a file (several .key files may be joined into one), or of a folder's .key files."""
    path = Path(path).expanduser()
    files = sorted(path.glob("*.key")) if path.is_dir() else [path]
    keys = [key for file in files for key in _find_keys(file, "public-key")]
    if not keys:
        raise ValueError(f"{path} holds no public key; `dspark keygen` writes one to a .key file")
    return keys


def read_client_keys(
    server_key: PathLike | None, client_key: PathLike | None, servers: int = 1
) -> list[ClientKeys | None]:
    """The keys for each of `servers` endpoints. The server file holds one for all, or one each in turn."""
    server_key = server_key or os.environ.get("DSPARK_SERVER_KEY")
    client_key = client_key or os.environ.get("DSPARK_CLIENT_KEY")
    if not server_key and not client_key:
        return [None] * servers
    if not server_key or not client_key:
        raise ValueError(
            "CURVE needs both the server's public key (DSPARK_SERVER_KEY) "
            "and this client's secret key (DSPARK_CLIENT_KEY)"
        )
    public, own = read_public_keys(server_key), read_key_pair(client_key)
    if len(set(public)) == 1:
        return [ClientKeys(public[0], own)] * servers
    if len(public) != servers:
        raise ValueError(
            f"{server_key} holds {len(public)} public keys; give only the server's, or one for each endpoint"
        )
    return [ClientKeys(key, own) for key in public]


def _create(path: Path, mode: int, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(text)


def _find_keys(path: Path, name: str) -> list[bytes]:
    try:
        text = read_bytes(path, _MOST_BYTES).decode("utf-8-sig").replace("\r", "\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; copy it as `dspark keygen` wrote it") from None
    except (OSError, ValueError) as error:
        raise failure(f"read the key file {path}", error) from None
    settings = _SETTING.findall(text)
    if any(found == "version" and value != _FILE_VERSION for found, value in settings):
        raise ValueError(f"{path}: this release reads version {_FILE_VERSION} of key files")
    keys = [(found, _checked(value.encode(), path)) for found, value in settings if found != "version"]
    return [key for found, key in keys if found == name]


def _checked(key: bytes, path: Path) -> bytes:
    """The error never quotes the key, which may be a secret."""
    with suppress(ValueError, KeyError, struct.error):
        if len(z85.decode(key)) == 32:
            return key
    raise ValueError(f"{path}: a key must be 40 characters of Z85 in plain quotes")
