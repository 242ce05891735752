import json

import pytest

from graphsafe import InputError
from graphsafe.cli import prompt_file
from graphsafe.cli.options import SamplingOptions

PROMPTS = ["Café, “please”?", "[1] {x} 50%"]
TEXT = "\n".join(PROMPTS) + "\n"
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in OBJECTS)


@pytest.fixture
def read(tmp_path):
    def entries(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompt_file.read_prompt_file(str(tmp_path / name), SamplingOptions())

    return entries


@pytest.mark.parametrize(("name", "text"), [("a.txt", TEXT), ("a.jsonl", JSON_LINES), ("a.txt", JSON_LINES)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_encodings_and_line_ends(read, name, text, encoding, newline):
    assert [entry.prompt for entry in read(name, text.replace("\n", newline).encode(encoding))] == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(OBJECTS, indent=2),
        json.dumps(PROMPTS),
        "\n".join(map(json.dumps, PROMPTS)),
        "\n".join(json.dumps(value, indent=2) for value in OBJECTS),
        "".join(f"\ufeff{json.dumps({**value, 'seed': None, 'max_tokens': 4.0})}\n" for value in OBJECTS),
    ],
)
def test_other_layouts_of_json(read, content):
    assert [entry.prompt for entry in read("a.json", content)] == PROMPTS


def test_only_line_ends_separate_prompts(read):
    assert [entry.prompt for entry in read("a.txt", "a\u2028b\x0cc\nd")] == ["a\u2028b\x0cc", "d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "no prompts"),
        ('"a"\n\n{"prompt": "b"\n"c"', "line 3 is not valid JSON"),
        ('"a"\n{"question": "b"}', 'line 2 needs one of "prompt"'),
        ('{"prompt": 3}', "line 1.*must be text"),
        ('{"prompt": "a", "top_p": 5}', "line 1: top_p"),
        ("[" * 100_000, "not valid JSON"),
        (b"PK\x03\x04\0\0", "not a text file"),
        ('"a"\n"привет"'.encode("cp1251"), "line 2 is not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_are_named_with_their_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read("a.jsonl", content)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(prompt_file, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than"):
        read("a.txt", TEXT)
