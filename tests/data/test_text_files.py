import json
import tracemalloc
from itertools import islice

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support.tiny import byte_tokenizer

from mqtui import open_checkpoint
from mqtui.data import files, text_files
from mqtui.data.documents import Document
from mqtui.data.files import Files
from mqtui.data.sampling import Shuffled
from mqtui.engine.calibration.rows import take_samples
from mqtui.engine.model.processor import Processor
from mqtui.errors import InputError

PROSE = "Thé quick brown fox jumps over the lazy dog 🦊. " * 20
TEXTS = st.text(st.sampled_from(' \r\n\t"\\[],a1é🦊\u2028\x85'), max_size=40)
RECORDS = st.lists(TEXTS | st.fixed_dictionaries({"text": TEXTS, "score": st.none() | st.floats(-9, 9)}))
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(text_files, "_READ_AHEAD", 16)


def read(path, content, length=1):
    path.write_bytes(content.encode())
    return [record.read() for record in Files(path, row_tokens=length)]


@seeded
@given(
    records=RECORDS, indent=st.none() | st.just(2), escaped=st.booleans(), bom=st.sampled_from(["", "\ufeff"])
)
def test_json_is_read_as_the_standard_library_reads_it(tmp_path, small_window, records, indent, escaped, bom):
    whole = json.dumps(records, indent=indent, ensure_ascii=escaped)
    lines = "\r\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    assert read(tmp_path / "a.json", bom + whole) == read(tmp_path / "a.jsonl", bom + lines) == records


@seeded
@given(records=RECORDS, at=st.integers(0, 200), stray=st.sampled_from(["", *'[]{},"x\0']))
def test_damaged_json_is_refused_where_the_standard_library_refuses_it(
    tmp_path, small_window, records, at, stray
):
    text = json.dumps(records, indent=1)
    at = 1 + at % (len(text) - 1)
    text = text[:at] + stray + text[at + 1 :]
    try:
        expected = json.loads(text)
    except json.JSONDecodeError as error:
        assume(error.msg != "Extra data")  # which is taken for further records
        with pytest.raises(InputError, match=f"line {error.lineno},|NUL|truncated"):
            read(tmp_path / "a.json", text)
    else:
        assert read(tmp_path / "a.json", text) == expected


@seeded
@given(text=TEXTS)
def test_plain_text_is_cut_by_characters_whatever_its_line_ends(tmp_path, small_window, text):
    pieces = read(tmp_path / "a.txt", text)
    whole = (tmp_path / "a.txt").read_text("utf-8").strip()
    assert pieces == [piece for at in range(0, len(whole), 8) if (piece := whole[at : at + 8]).strip()]


@pytest.mark.parametrize("suffix", ["txt", "json", "jsonl", "csv"])
def test_memory_follows_the_rows_and_not_the_file(tmp_path, suffix):
    path, lines = tmp_path / f"large.{suffix}", f'"{PROSE}"\n' * 6000
    text = {
        "txt": PROSE * 6000,
        "jsonl": lines,
        "json": json.dumps([PROSE] * 6000),
        "csv": f"text\n{lines}",
    }
    path.write_text(text[suffix], "utf-8")
    tracemalloc.start()
    taken = list(islice(Shuffled(Files(path, row_tokens=64), 0), 8))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(taken) == 8 and peak_bytes < path.stat().st_size / 5


def test_only_the_start_of_a_long_record_is_tokenized(llama, monkeypatch):
    tokenizer, lengths = byte_tokenizer(), []
    whole, call = tokenizer(PROSE)["input_ids"], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, text, **keys: lengths.append(len(text)) or call(self, text, **keys),
    )
    processor = Processor(open_checkpoint(llama), tokenizer)
    rows = take_samples([Document("a book", PROSE * 5000)], processor, (8, 64)).tokens
    assert rows.flatten().tolist() == whole[: 8 * 64] and sum(lengths) < 20_000


@pytest.mark.parametrize(("content", "place"), [('["a",\n"{}"]', "record 2"), ('"a"\n"{}"', "line 2")])
def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch, content, place):
    for module in ("text_files", "records"):
        monkeypatch.setattr(f"mqtui.data.{module}.MAX_RECORD_BYTES", 100)
    with pytest.raises(InputError, match=f"{place}, .* limit of 100 bytes"):
        read(tmp_path / "a.json", content.format("x" * 1000))


@pytest.mark.parametrize("content", ['["a", "b", "c"]', '"a"\n\n"b"\n"c"'])
def test_only_the_first_records_are_sampled(tmp_path, monkeypatch, content):
    monkeypatch.setattr(files, "MAX_RECORDS", 2)
    assert read(tmp_path / "a.json", content) == ["a", "b"]


@pytest.mark.parametrize("content", ["[" * 10**5, f"[{'9' * 5000}]", f'"a"\n{"9" * 5000}'], ids=range(3))
def test_deep_nesting_and_endless_numbers_are_refused(tmp_path, content):
    with pytest.raises(InputError, match="is not JSON"):
        read(tmp_path / "a.json", content)
