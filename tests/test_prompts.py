"""Files of prompts."""

import csv
import random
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
        ("a.txt", 'id\tprompt\r\n1\t"a cat, grey"\r\n2\té #1\r\n'.encode("utf-16")),
    ],
)
def test_prompts_are_read_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert pipelines.read_prompts(name) == ["a cat, grey", "é #1"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "My list\nprompt\na cat, grey\na fox\n"),
        ("a.csv", 'Prompts,,\n,,\nid,Prompt text,seed\n1,"a cat, grey",5\n,,\n2,a fox,6\n'),
        ("a.csv", 'Prompts, March\nid,prompt\n1,"a cat, grey"\nid,prompt\n2,a fox\n'),
        ("a.csv", 'The "best" ones\n\ntext\n"a cat, grey"\na fox'),
        ("a.csv", "sep=;\nprompt;scale\na cat, grey;7,5\na fox;3\n"),
        ("a.csv", "id|prompt\n1|a cat, grey\n2|a fox\n"),
        ("a.csv", "id\tprompt\n1\ta cat, grey\n2\ta fox\n"),
        ("a.csv", 'prompt, kind\n"a cat, grey", pets\na fox, wild\n'),
        ("a.csv", 'negative prompt,prompt\nblur,"a cat, grey",\n,a fox,\n'),
        ("a.csv", 'text,kind\n"a cat, grey",prompt\na fox,caption\n'),
        ("a.tsv", 'prompt,seed\n"a cat, grey",1\na fox\n'),
        ("a.txt", "```text\na cat, grey\n\ufeffa fox\n```\n"),
        ("a.json", '{"images": [{"id": 1}], "annotations": [{"caption": "a cat, grey"}, {"caption": "a fox\\n"}]}'),
        ("a.json", '{"0a1": {"prompt": "a cat, grey", "category": ["pets"]}, "b2": {"prompt": "a fox"}}'),
        ("a.json", '{"id": {"0": 4, "1": 5, "2": 6}, "prompt": {"0": "a cat, grey", "1": null, "2": "a fox"}}'),
        ("a.json", '{"captions": ["a cat, grey"]}\n{"prompts": ["a fox"]}\n'),
    ],
)
def test_titles_separators_and_published_layouts(name, text):
    Path(name).write_text(text, encoding="utf-8")
    assert pipelines.read_prompts(name) == ["a cat, grey", "a fox"]


@pytest.mark.parametrize("separator", ",;\t|")
def test_whatever_a_spreadsheet_writes_is_read_back(separator):
    chance = random.Random(0)
    prompts = ["".join(chance.choices('ab "",;|\n', k=6)).strip() for _ in range(300)]
    with Path("a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "seed"), *((text, 1) for text in prompts)])
    assert pipelines.read_prompts("a.tsv") == list(dict.fromkeys(filter(None, prompts)))


def test_quotes_that_no_spreadsheet_wrote_and_words_that_head_nothing_are_kept():
    prompts = ['"OPEN" on a sign', '"a" and "b"', '"unclosed', 'a 5" nail', "caption", "text"]
    for text in ("Prompt\tNote\n" + "".join(f"{prompt}\tx\n" for prompt in prompts), "\n".join(prompts)):
        Path("a.tsv").write_text(text)
        assert pipelines.read_prompts("a.tsv") == prompts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b" \n", "no prompts"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.csv", b"1,a cat\n2,a dog\n", "none is headed"),
        ("a.json", b"[1]", "expected text"),
        ("a.json", b'{"a fox": "animals"}', "expected text"),
        ("a.jsonl", b'"a fox"\n{"prompt": "a c', "line 2"),
        ("a.txt", "a fox".encode("utf-16-le"), "NUL"),
        ("a.csv", b"1;a cat\n2;a dog\n", "none is headed"),
        ("a.csv", b"prompt,seed\na cat, asleep,1\n", "line 2 has more cells"),
        ("a.csv", b"id,prompt\n1,a fox\n2,a cat,asleep\n", "line 3 has more cells"),
        ("a.csv", b"prompt,seed\na fox,1\na cat,asleep,\n", "line 3 has more cells"),
        ("a.csv", b"prompt,seed\na cat, asleep\n", "line 2 .* cuts short"),
        ("a.csv", b'prompt,seed\n"a fox",1\n"a cat', "line 3 has quotes that do not close"),
        ("a.tsv", b'prompt\tseed\n"a fox\t1\na nail of 5"\t2\n', "line 2 has quotes"),
        ("a.csv", b"id,prompt\n1,a fox\na cat\n", "line 3 has no cell"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
    ],
)
def test_a_file_without_prompts_is_refused(name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(rcdm.BadInput, match=words):
        pipelines.read_prompts(name)
