"""Tables and folders give the same documents as JSON does."""

import csv
import gzip
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from mqtui.data import files
from mqtui.data.documents import parse_document
from mqtui.data.files import HELD_OUT, Files
from mqtui.data.sampling import Shuffled
from mqtui.errors import InputError


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def record(number):
    turn = call("find", word=f'a "{number}", é') if number % 2 else call("wait", seconds=number)
    return {"messages": [{"role": "user", "content": f"Hi;\n{number}"}, turn]}


RECORDS = [record(number) for number in range(150)]


def contents(path, seed=0, **options):
    found = (document.content for document in Shuffled(Files(path, **options), seed))
    return [getattr(content, "turns", content) for content in found]


def save_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 100)


def save_csv(cell, path, **dialect):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **dialect).writerows([["messages"], *([cell(own["messages"])] for own in RECORDS)])


def save_json_column(path):
    turns = pyarrow.array([[json.dumps(turn) for turn in own["messages"]] for own in RECORDS])
    pyarrow.parquet.write_table(pyarrow.table({"messages": turns.cast(pyarrow.list_(pyarrow.json_()))}), path)


TABLE = pyarrow.Table.from_pylist(RECORDS)
WRITERS = {
    "groups.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=70),
    "json.parquet": save_json_column,
    "file.feather": lambda path: pyarrow.feather.write_feather(TABLE, path),
    "stream.arrow": lambda path: save_stream(TABLE, path),
    "json.csv": lambda path: save_csv(json.dumps, path),
    "pandas.tsv": lambda path: save_csv(repr, path, delimiter="\t"),
    "lines.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, RECORDS)).encode())
    ),
    "wide.json": lambda path: path.write_text(json.dumps(RECORDS, indent=1), "utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_chats_in_the_same_order(name, tmp_path):
    (tmp_path / "plain.json").write_text(json.dumps(RECORDS))
    WRITERS[name](tmp_path / name)
    found = contents(tmp_path / name)
    assert found == contents(tmp_path / "plain.json") and len(found) == 150


@pytest.mark.parametrize("name", ["groups.parquet", "file.feather", "stream.arrow", "lines.jsonl.gz"])
@pytest.mark.parametrize("share", [0.001, 0.5])
def test_a_truncated_file_is_named(name, share, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: 1 + int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} (cannot be read|is damaged)"):
        contents(path)


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n1,"Yes, ""we"" can"\n2,No\n',
        '\ufeffsep=;\r\nText ;Id;\r\n"Yes, ""we"" can";1;\r\n;;\r\nNo;2;\r\n',
        'Our data,\n\nid, text\n1, "Yes, ""we"" can"\n2, No',
        'text\rYes, "we" can\rNo\r',
        'text\tnote\nYes, "we" can\t"unquoted" words\nNo\n',
    ],
)
def test_csv_as_people_save_it_gives_the_same_text(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert contents(tmp_path / "a.csv", None) == ['Yes, "we" can', "No"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,text\n1,a\n2,b,c\n", "line 3, is not CSV: it has 3 cells"),
        ('id,text\n1,"a\n2,b\n', "line 2, is not CSV"),
        ("Hi,Hello\n", "no header"),
        ("id,messages\n1,[{role\n", "record 1 on line 2 holds no text.*must be JSON"),
    ],
)
def test_a_bad_row_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        contents(tmp_path / "a.csv")


def test_a_saved_data_set_gives_the_split_that_is_wanted(tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / split).mkdir()
        save_stream(pyarrow.table({"text": [split]}), folder / "data-00000-of-00001.arrow")
        save_stream(pyarrow.table({"indices": [0]}), folder / "cache-1a2b.arrow")
        for name in ("state.json", "dataset_info.json", "../dataset_dict.json", "../README.md"):
            (folder / name).write_text('{"splits": []}')
    assert (contents(tmp_path), contents(tmp_path, splits=HELD_OUT)) == (["train"], ["test"])
    assert contents(tmp_path / "test") == ["test"]


def test_a_large_folder_says_how_much_was_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FOLDER_BYTES", 8)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name * 5)
    assert contents(tmp_path, None) == ["aaaaa", "bbbbb"]
    assert Shuffled(Files(tmp_path), 0).limit == "the first 2 files"


def test_the_digest_follows_every_file_and_image_and_not_the_place(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "chats.jsonl").write_text(json.dumps({"image": "../a.png", "text": "A gull"}))
    digests = [Files(folder).digest()]
    for name, content in (("../a.png", "one"), ("../a.png", "two"), ("more.txt", "one"), ("more.txt", "two")):
        (folder / name).write_text(content)
        digests.append(Files(folder).digest())
    assert len(set(digests)) == 5 and Files(folder.rename(tmp_path / "moved")).digest() == digests[-1]


def test_a_repositorys_own_documents_are_not_data(tmp_path):
    for name in ("README_zh.md", "LICENSE-MIT.txt", "CHANGELOG.md", "requirements.txt", "readme.jsonl"):
        (tmp_path / name).touch()
    assert Files(tmp_path).found == [tmp_path / "readme.jsonl"]


def test_a_list_of_texts_that_have_roles_is_not_one_chat(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": own, "role": "prompter"} for own in "ab"]))
    assert [parse_document(record).content for record in Files(path)] == ["a", "b"]
