"""Files of prompts."""

from pathlib import Path

import pytest

import rcdm
from rcdm import pipelines

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffa cat, grey\r\n\r\n  é #1 \r\na cat, grey".encode()),
        ("a.txt", "a cat, grey\né #1\n".encode("utf-16")),
        ("a.json", '["a cat, grey", {"Prompt": "é #1"}]'.encode()),
        ("a.jsonl", '{"caption": "a cat, grey"}\n"é #1"\n'.encode()),
        ("a.csv", 'id,prompt\n1,"a cat, grey"\n2,é #1\n'.encode()),
        ("a.csv", "id;prompt\n1;a cat, grey\n2;é #1\n".encode()),
        ("a.csv", '"a cat, grey"\né #1\n'.encode()),
        ("a.tsv", "Prompt\tCategory\na cat, grey\tpets\né #1\tsigns\n".encode()),
    ],
)
def test_prompts_are_read_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert pipelines.read_prompts(name) == ["a cat, grey", "é #1"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b" \n", "no prompts"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.csv", b"1,a cat\n2,a dog\n", "none is headed"),
        ("a.json", b"[1]", "expected text"),
    ],
)
def test_a_file_without_prompts_is_refused(name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(rcdm.BadInput, match=words):
        pipelines.read_prompts(name)
