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
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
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


@pytest.mark.parametrize("text", ["25°C", "naïve", "São João não é", "What is 5 € in £?", "a +AGE- b ~{ab~}"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_short_text_is_not_taken_for_another_code_page(read, capsys, text, encoding):
    assert read("a.txt", text.encode(encoding))[0].prompt == text
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("text", ["What does \x1b[0m do, Zoë?", "%PDF-1.4 means what?", "привет", "你好"])
def test_utf8_is_read_whatever_it_says(read, text):
    assert read("a.txt", text)[0].prompt == text


def test_an_accent_late_in_a_long_file_is_read(read):
    assert read("a.txt", ("plain " * 50_000 + "\ncafé au lait").encode("cp1252"))[1].prompt == "café au lait"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max_token", '"max_tokens"'),
        ("Temperature", '"temperature"'),
        ("temprature", '"temperature"'),
        ("topP", '"top_p"'),
        ("top-k ", '"top_k"'),
        ("N", '"n"'),
        ("stops", '"stop"'),
        ("chat_template_args", '"chat_template_kwargs"'),
        ("maxNewTokens", '"max_tokens"'),
        ("system", '"messages"'),
        ("min_tokens", "no such option"),
        ("sampling_params", "beside the prompt"),
    ],
)
def test_a_field_that_was_meant_to_change_the_answer_is_named(read, name, advice):
    with pytest.raises(InputError, match=f"line 2: '{name}' would have no effect.*{advice}"):
        read("a.jsonl", '"a"\n' + json.dumps({"prompt": "b", name: 1}))


def test_the_users_own_fields_pass(read):
    names = (
        "id prompt_id message_id seed_id topic step speed num_tokens prompt_tokens token_ids max_tokens_used"
    )
    own = {**dict.fromkeys(names.split(), 1), "system": None}
    assert read("a.jsonl", json.dumps({"prompt": "a", **own}))[0].extras == own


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
        ('{"messages": [{"role": "User ", "content": "a"}]}', 'line 1: the role .User . should be "user"'),
        ("[" * 100_000, "not valid JSON"),
        (b"PK\x03\x04\0\0", "not a text file"),
        ('"a"\n"b"'.encode("utf-16")[:-1], "line 2 is not valid UTF-16"),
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
