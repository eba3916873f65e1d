"""Key files as people save and join them."""

import pytest
import zmq.auth

from dspark.client import Client
from dspark.protocol.keys import read_key_pair, read_public_keys, write_key_pair

KEY = "0#9#%1+Ab=2:^!/3*?&<4>()[5]{}@6$#.-7aB#c"  # Z85 includes the comment sign


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('curve\n    public-key = "KEY"\n', "utf-8"),
        ('# café\r\n\r\ncurve\r\n\tpublic-key="KEY"  # rack 2\r\n', "utf-8-sig"),
        ("curve\r    public-key = 'KEY'", "utf-8"),
        (f'public-key = KEY\n\ufeff# public-key = "{"0" * 40}"\n', "utf-8"),
    ],
)
def test_a_key_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "a.key").write_bytes(text.replace("KEY", KEY).encode(encoding))
    assert read_public_keys(tmp_path / "a.key") == [KEY.encode()]
    (tmp_path / "b").write_bytes(text.replace("KEY", KEY).replace("public", "secret").encode(encoding))
    assert read_key_pair(tmp_path / "b").secret == KEY.encode()


def test_joined_files_folders_and_pyzmqs_own_certificates_are_read(tmp_path):
    pairs = [write_key_pair(tmp_path / "a"), zmq.auth.create_certificates(tmp_path, "b")]
    publics = [read_key_pair(secret).public for _, secret in pairs]
    (tmp_path / "joined").write_text("".join((tmp_path / name).read_text() for name in ("a.key", "b.key")))
    assert read_public_keys(tmp_path / "joined") == read_public_keys(tmp_path) == publics
    with pytest.raises(ValueError, match="2 public keys"):
        Client(server_key=tmp_path / "joined", client_key=pairs[0][1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "0 secret keys"),
        (f'public-key = "{KEY}"', "0 secret keys"),
        (f'secret-key = "{KEY}"\n' * 2, "2 secret keys"),
        (f'secret-key = "{KEY[:35]}"', "a key must be 40"),
        (f'secret-key = "{"#" * 40}"', "a key must be 40"),
        (f'secret-key = "{KEY[:39]}é"', "a key must be 40"),
        (f"secret-key = \u201c{KEY}\u201d", "in plain quotes"),
        (f'public-key\nsecret-key = "{KEY}"', "a key must be 40"),
        (f'version = "2"\nsecret-key = "{KEY}"', "this release reads version 1"),
    ],
)
def test_a_bad_secret_file_is_explained_but_never_quoted(tmp_path, text, cause):
    (tmp_path / "a").write_text(text)
    with pytest.raises(ValueError, match=cause) as raised:
        read_key_pair(tmp_path / "a")
    assert KEY[:10] not in str(raised.value)


def test_a_file_in_another_encoding_is_named_and_not_left_out_of_its_folder(tmp_path):
    public, _ = write_key_pair(tmp_path / "a")
    (tmp_path / "b.key").write_text(public.read_text(), "utf-16")
    with pytest.raises(ValueError, match=r"b\.key is not UTF-8"):
        read_public_keys(tmp_path)


def test_one_key_alone_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs both"):
        Client(server_key=write_key_pair(tmp_path / "a")[0])
