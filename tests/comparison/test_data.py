"""What is scored, and what is said of input that cannot be."""

import json
import shutil

import pytest
import torch
from support import tiny
from support.commands import group, quantize
from tokenizers import AddedToken
from transformers import AutoTokenizer

from mqtui import open_checkpoint
from mqtui.data.chats import Chat
from mqtui.data.files import Files
from mqtui.data.records import Record
from mqtui.data.sampling import Shuffled
from mqtui.engine.evaluation.chats import chat_tokens
from mqtui.engine.model.processor import Processor

TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content | trim }}</s>\n{% endfor %}"
# As Qwen3's does, it drops the reasoning of all turns but the last.
FORGETFUL = TEMPLATE.replace("turn.content", "(turn.content if loop.last else turn.content.split('|')[-1])")
STORY = " ".join(
    f"On day {day} the keeper counted {day * day} gulls and {day % 7} boats." for day in range(400)
)


def chat(*turns):
    return [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]


def code(outcome):
    return outcome.code, outcome.json["problems"][0]["code"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [(TEMPLATE, "hm|a</s>so|user</s>"), (FORGETFUL, "a</s>user</s>"), (None, " hm|aso|user")],
)
def test_only_the_assistants_turns_are_scored(llama, template, expected):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = template
    turns = chat("a", " hm|a", "so", "so|user", "more")
    tokens, scored = chat_tokens(Processor(open_checkpoint(llama), tokenizer), Chat("here", turns), 500)
    assert tokenizer.decode([tokens[position] for position in scored]) == expected


@torch.no_grad()
def test_a_chat_goes_through_the_template(compare, llama, tmp_path, jsonl):
    source = shutil.copytree(llama, tmp_path / "chat")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    data = jsonl([{"messages": chat("Why?", "Because.")}])
    result = compare(source, "--data", data, against=source).json
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(source).encode("<s>user:Why?</s>\n<s>assistant:Because.</s>")
    )
    logits = tiny.load(source).float()(ids[None, :-1]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[-9:], ids[-9:])
    assert result["tokens"] == 9 and result["candidates"][0]["perplexity"] == pytest.approx(
        loss.exp().item(), rel=1e-3
    )
    assert result["candidates"][0]["kl_low"] is None and result["problems"][0]["code"] == "few-sequences"


def test_figures_are_given_for_each_kind_of_text(compare, made, jsonl, tmp_path):
    (default,) = compare(made["int4"], "--tokens", 1500).json["candidates"]
    assert list(default["kinds"]) == ["prose", "code", "chat"]
    assert sum(kind["kl"] * kind["items"] for kind in default["kinds"].values()) == pytest.approx(
        1500 * default["kl"]
    )
    (tmp_path / "story.txt").write_text(STORY)
    mixed = jsonl([{"text": "SELECT 1", "kind": "sql"}, {"prompt": "Hi", "completion": "Hello"}])
    (own,) = compare(made["int4"], "--data", mixed, "--data", tmp_path / "story.txt", "--tokens", 600).json[
        "candidates"
    ]
    assert own["kinds"].keys() == {"data.jsonl: sql", "data.jsonl: chat", "story.txt: text"}


def test_a_file_as_people_save_it_gives_the_same_figures(compare, made, tmp_path):
    lines = [json.dumps({"text": line}) for line in STORY.split(". ")[:12]]
    for suffix in ("jsonl", "txt"):
        (clean := tmp_path / f"clean.{suffix}").write_text("\n".join(lines))
        (saved := tmp_path / f"saved.{suffix.upper()}").write_bytes(
            ("\ufeff" + "\r\n".join([*lines, "", ""])).encode()
        )
        assert len({compare(made["int4"], "--data", path).json["text_id"] for path in (clean, saved)}) == 1


def test_a_few_tokens_of_a_long_file_come_from_all_over_it(compare, made, tmp_path):
    (tmp_path / "long.txt").write_text("a" * 200_000 + "b" * 200_000)
    result = compare(made["int4"], "--data", tmp_path / "long.txt", "--tokens", 512).json
    assert (result["tokens"], result["sequences"]) == (512, 16)
    cut = Shuffled(Files(tmp_path / "long.txt", row_tokens=8192), 0)
    assert {document.content[0] for document in list(cut)[:4]} == {"a", "b"}


def test_a_hub_data_set_loses_only_its_unanswered_chats(compare, made, monkeypatch):
    records = [{"messages": chat("Hi", f"Hello {number}")} for number in range(9)] + [
        {"messages": chat("Hi")}
    ]
    monkeypatch.setattr(
        "mqtui.data.sampling.hub_records", lambda name, *_: [Record.of(name, own) for own in records]
    )
    result = compare(made["int4"], "--data", "org/chats").json
    assert result["sequences"] == 9 and [problem["code"] for problem in result["problems"]] == [
        "chat-without-answer"
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("empty.txt", "", "data-empty"),
        ("blank.txt", "\ufeff \r\n", "data-empty"),
        ("letter.txt", "a", "data-empty"),
        ("empty.jsonl", "", "data-empty"),
        ("asking.jsonl", json.dumps({"messages": chat("Hi")}), "chat-without-answer"),
        ("silent.jsonl", json.dumps({"messages": chat("Hi", " ")}), "chat-without-answer"),
        (
            "mixed.json",
            json.dumps([{"messages": chat("Hi", "Ho")}, {"messages": chat("Hi")}]),
            "chat-without-answer",
        ),
        ("broken.jsonl", '{"text": "a', "data-not-json"),
        ("half.jsonl", '{"text": "a \\ud800"}', "data-record-unusable"),
        ("ids.jsonl", '{"input_ids": [1, 99999]}', "data-foreign-tokens"),
        ("table.csv", "a,b", "data-no-header"),
        ("table.xlsx", "a,b", "data-kind"),
        ("absent.txt", None, "data-missing"),
    ],
)
def test_data_that_cannot_be_scored_is_named(compare, made, tmp_path, name, content, expected):
    if content is not None:
        (tmp_path / name).write_text(content)
    outcome = compare(made["int4"], "--data", tmp_path / name)
    assert code(outcome) == (2, expected) and name in outcome.err and outcome.json["problems"][0]["remedy"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("--tokens", 0), "number-out-of-range"),
        (("--sequence-length", 513), "sequence-too-long"),
        (("--report", "report.pdf"), "report-unusable"),
        (("--prompt", " "), "prompt-empty"),
    ],
)
def test_a_bad_option_is_named(compare, made, words, expected):
    outcome = compare(made["int4"], *words)
    assert code(outcome) == (2, expected) and f"See {words[0]}" in outcome.err


def test_another_tokenizer_is_refused_but_an_added_token_is_not(compare, made, tmp_path):
    other = shutil.copytree(made["int4"], tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens([AddedToken("<extra>", special=True)])
    tokenizer.save_pretrained(other)
    assert compare(other, "--tokens", 64).code == 0
    core = json.loads((other / "tokenizer.json").read_text())
    vocabulary = core["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(core))
    outcome = compare(other)
    assert code(outcome) == (2, "tokenizers-differ") and "2 of 128 tokens, such as 'a'" in outcome.err


def test_a_candidate_that_is_damaged_or_of_another_kind_is_named(compare, llama, tmp_path):
    weights = tiny.tensors(llama)
    weights["model.norm.weight"][3] = torch.nan
    assert code(compare(tiny.rewrite(llama, tmp_path / "nan", weights), "--tokens", 64)) == (
        1,
        "predicts-nan",
    )
    assert code(compare(tiny.save("bert", tmp_path / "bert"))) == (2, "outputs-differ")


def test_text_that_calibration_saw_draws_a_warning(compare, llama, tmp_path, jsonl):
    (tmp_path / "calibration.txt").write_text(STORY)
    calibration = {"data": str(tmp_path / "calibration.txt"), "samples": 2, "sequence_length": 16}
    tuned = quantize(
        llama, tmp_path / "tuned", group("mlp", "W8A16", method="imatrix"), calibration=calibration
    )
    plain = quantize(llama, tmp_path / "plain", group("mlp", "W8A16"), calibration=calibration)
    seen = [{"text": STORY[at : at + 200].upper()} for at in range(0, 4000, 1000)]
    data = jsonl(seen + [{"text": record["text"][::-1]} for record in seen])
    outcome = compare(tuned, plain, "--data", data)
    assert [candidate["seen_in_calibration"] for candidate in outcome.json["candidates"]] == [0.5, None]
    assert "warning: tuned was calibrated on text that overlaps 50%" in outcome.err
    assert not compare(tuned, "--tokens", 2000).json["problems"]
