"""CURVE key files, in ZeroMQ's certificate format."""

import codecs
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

PathLike = str | os.PathLike[str]

_FILE_VERSION = "1"
_MAX_FILE_BYTES = 1 << 20
# Z85 has no quotes and no spaces, but it has '#', so a comment can start only where a value has ended.
_SETTING = re.compile(r"""([\w-]+)\s*=\s*["'\u201c\u201d]?([^"'\u201c\u201d]*?)["'\u201c\u201d]?(\s+#.*)?""")
_SECTION = re.compile(r"(metadata|curve)(\s+#.*)?")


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
    secrets = _read_keys(path, "secret-key")
    if len(secrets) != 1:
        raise ValueError(
            f"{path} holds {len(secrets)} secret keys; give one .key_secret from `dspark keygen`"
        )
    return KeyPair(zmq.curve_public(secrets[0]), secrets[0])


def read_public_keys(path: PathLike) -> list[bytes]:
    """Every public key of a file (several .key files may be joined into one), or of a folder's .key files."""
    files = sorted(Path(path).glob("*.key")) if Path(path).is_dir() else [Path(path)]
    keys = [key for file in files for key in _read_keys(file, "public-key")]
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


def _read_keys(path: PathLike, name: str) -> list[bytes]:
    """Errors give the line's number and never its text, which may be a secret."""
    keys = []
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        line = line.replace("\ufeff", "").strip()
        if not line or line.startswith("#") or _SECTION.fullmatch(line):
            continue
        setting = _SETTING.fullmatch(line)
        if not setting:
            raise ValueError(f'{path}, line {number}: expected a line such as {name} = "..."')
        found, value = setting[1].lower(), setting[2]
        if found == "version" and value != _FILE_VERSION:
            raise ValueError(
                f"{path}, line {number}: this release reads version {_FILE_VERSION} of key files"
            )
        if found == name:
            if not _is_key(value):
                raise ValueError(f"{path}, line {number}: a key is 40 characters of Z85, and this is not")
            keys.append(value.encode())
    return keys


def _read_text(path: PathLike) -> str:
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large to be a key file")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode(
        "utf-16" if is_utf16 else "utf-8", errors="replace"
    )  # keys are ASCII, comments may not be


def _is_key(text: str) -> bool:
    try:
        return len(z85.decode(text.encode("ascii"))) == 32
    except (ValueError, KeyError, struct.error):
        return False
