import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspark.tools.prompts import Prompt, read_prompts

ENTRIES = [{"prompt": "Café?\r\nA line\u2028separator 🙂", "source": "chat"}, {"prompt": "2 + 2"}]
EXPECTED = [Prompt(ENTRIES[0]["prompt"], "chat"), Prompt("2 + 2", "")]
CLEAN = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)

SAVED_AS = {
    "clean": CLEAN.encode(),
    "no last newline": CLEAN.rstrip("\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": CLEAN.replace("\n{", "\n\ufeff{").encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n\n")).encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "array": json.dumps(ENTRIES).encode(),
    "indented array": json.dumps(ENTRIES, indent=2).encode("utf-8-sig"),
    "indented objects": "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES).encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_saved_form_reads_the_same(tmp_path, form):
    (tmp_path / "prompts").write_bytes(SAVED_AS[form])
    assert read_prompts(tmp_path / "prompts") == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\r\n\r\n{"prompt": "b"\r\n{"prompt": "c"}', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "cut of', "line 2: not valid JSON .Unterminated string"),
        (b"Just a question", "line 1: not valid JSON"),
        (b'{"prompt": "a"}\n{"answer": "b"}', 'line 2: no "prompt".* among the keys ."answer"'),
        (b'[\n "a",\n {"prompt": 7}\n]', 'line 3: "prompt" must be some text, not 7'),
        (b'[\n "a",\n oops\n]', "line 3: not valid JSON"),
        (b'{"prompt": " "}', 'line 1: "prompt" must be some text'),
        (b"\n12", "line 2: expected .*, not 12"),
        (b'\xef\xbb\xbf{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: byte 0xe9 is not valid UTF-8"),
        (b'{"prompt": "\\ud83d"}', "line 1: half of an escaped character"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "damaged gzip"),
        (b"\n\n", "has no prompts"),
        (b"[]", "has no prompts"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "prompts")


@given(
    texts=st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_any_text_survives(tmp_path_factory, texts, encoding):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    lines = (json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    path.write_bytes("\r\n".join(lines).encode(encoding))
    assert [prompt.text for prompt in read_prompts(path)] == texts
