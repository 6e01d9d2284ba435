import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.predictions import open_reader, stock
from support.tiny import byte_tokenizer, save_narrow

from mqtui.comparison import options
from mqtui.engine.calibration import sampling
from mqtui.engine.calibration.data import load_samples
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.devices import choose_hardware
from mqtui.engine.hardware.memory import Memory
from mqtui.errors import InputError
from mqtui.preset.model import Calibration

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return open_reader(save_narrow("llama", tmp_path_factory.mktemp("llama"), initializer_range=0.3))


def tokens(reader, events=None, **settings):
    emit = (events if events is not None else []).append
    return load_samples(reader, Calibration(**settings), RunContext(choose_hardware("cpu"), emit)).tokens


def rows(reader, path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return byte_tokenizer().batch_decode(tokens(reader, data=str(path), **settings))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "café\nau lait"),
        ("windows.TXT", "\ufeffcafé\r\nau lait\r\n\r\n"),
        ("powershell.txt", "café\r\nau lait".encode("utf-16")),
        ("table.csv", 'id;Text\r\n1;"café\r\nau lait"\r\n'),
        ("strings.json", '["café\\nau lait", "", {"text": null}]'),
        ("lines.json", '{"text": ""}\n{"text": "café\\nau lait"}\n'),
        ("list.jsonl", '[\n  {"text": "café\\nau lait"}\n]'),
        ("one.json", '\ufeff{"Text": "café\\nau lait"}'),
        ("lines.jsonl", '\ufeff\r\n{"text": "café\\nau lait", "id": 1}\r\n  \r\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_text(name, content, reader, tmp_path):
    assert rows(reader, tmp_path / name, content) == ["café\nau lait"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_chats_go_through_the_models_template(record, suffix, reader, tmp_path):
    assert rows(reader, tmp_path / f"chat.{suffix}", json.dumps(record)) == ["<user>Hi<assistant>Hello"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", " \n", "holds no text"),
        ("empty.json", "[]", "holds no text"),
        ("latin.txt", "café au".encode("latin-1"), "not UTF-8"),
        ("binary.txt", b"text\0\0", "not UTF-8"),
        ("table.csv", "text\n", "holds no text"),
        ("table.xlsx", "text\n", "not a file of text, JSON, CSV"),
        ("broken.jsonl", '"fine"\n\n{"text": }', "line 3, is not JSON"),
        ("other.jsonl", '"fine"\n{"body": "x"}', 'line 2 holds no text. Give each record a "text"'),
        ("mute.json", '[{"role": "user"}]', "message without text"),
        ("half.json", '["\\ud83d"]', "surrogate"),
        ("quoted.json", '[{"input_ids": ["1"]}]', "not one list of whole numbers"),
        ("foreign.json", '[{"input_ids": [1, 999.0]}]', "token 999, but the model has 256"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message, reader, tmp_path):
    with pytest.raises(InputError, match=message):
        rows(reader, tmp_path / name, content)


def test_rows_come_from_all_over_a_file_as_the_seed_decides(reader, tmp_path):
    text = "".join(f"{number:08}" for number in range(4000))
    first, again, other = (
        rows(reader, tmp_path / "long.txt", text, samples=8, sequence_length=8, seed=seed)
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) == 8 and max(map(int, first)) > 2000


def test_a_short_file_is_used_whole_and_reported(reader, tmp_path):
    (tmp_path / "short.txt").write_text("x" * 100)
    events = []
    assert tokens(reader, events, data=str(tmp_path / "short.txt"), samples=16, sequence_length=10).shape == (
        10,
        10,
    )
    assert "100 usable tokens of the 160" in events[0].message


def test_rows_longer_than_the_models_context_are_refused(reader):
    with pytest.raises(InputError, match="model's 256 positions"):
        tokens(reader, sequence_length=257)


def test_a_hub_data_set_is_streamed_from_its_training_split(reader, monkeypatch):
    def load_dataset(repo, configuration, streaming):
        assert (repo, configuration, streaming) == ("org/name", "english", True)
        return {"test": [{"text": "wrong"}], "train_sft": iter([{"messages": CHAT}])}

    monkeypatch.setitem(
        sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset, __version__="4.8.6")
    )
    assert byte_tokenizer().batch_decode(tokens(reader, data="org/name:english")) == [
        "<user>Hi<assistant>Hello"
    ]
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"\[datasets\]"):
        tokens(reader, data="org/name")


def test_a_datasets_release_that_would_hang_is_never_called(reader, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(__version__="4.8.5"))
    with pytest.raises(InputError, match=r"datasets 4\.8\.5 would hang.* Upgrade"):
        tokens(reader, data="org/name")


@torch.no_grad()
def test_self_sampled_text_follows_the_models_distribution(reader):
    """Every seventh row has only its first token given, and no opening is longer than 48."""
    sampled = tokens(reader, samples=70, sequence_length=128)
    assert sampled.shape == (70, 128) and len(sampled.unique(dim=0)) == 70
    drawn = torch.zeros_like(sampled, dtype=torch.bool)
    drawn[::7, 1:] = drawn[2::7, 48:] = True
    predicted = stock(reader.checkpoint.name)(sampled).logits[:, :-1].log_softmax(-1)[drawn[:, 1:]]
    surprise = -predicted.gather(1, sampled[drawn][:, None]).mean()
    entropy = -(predicted.exp() * predicted).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), rel=0.05)


def test_self_sampled_text_holds_chats_and_code(reader):
    _, chat, code = byte_tokenizer().batch_decode(tokens(reader, samples=3, sequence_length=64))
    assert chat.startswith("<user>Explain ") and "<assistant>" in chat
    assert code.startswith("import os\n")


def test_rows_of_the_default_length_are_two_passages_each(reader):
    assert tokens(reader, samples=2).equal(tokens(reader, samples=4, sequence_length=128).view(2, 256))


def test_a_long_system_prompt_keeps_rows_whole(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "You are a model with a long system prompt." + tokenizer.chat_template
    tokenizer.save_pretrained(save_narrow("llama", tmp_path))
    reader = open_reader(tmp_path)
    assert tokens(reader, samples=2).equal(tokens(reader, samples=2, sequence_length=256))


def test_self_sampled_text_is_seeded_and_cached(reader, tmp_path, monkeypatch):
    size, first_events, later_events = {"samples": 2, "sequence_length": 8}, [], []
    first = tokens(reader, first_events, **size)
    assert torch.equal(tokens(reader, later_events, **size), first)
    assert first_events and not later_events
    monkeypatch.setattr("mqtui.checkpoint.identity.cache_folder", lambda: tmp_path)
    assert torch.equal(tokens(reader, **size), first)
    assert not torch.equal(tokens(reader, seed=1, **size), first)


def test_damaged_samples_are_drawn_again(reader, user_folders):
    first = tokens(reader, samples=2, sequence_length=8).clone()
    (cached,) = (user_folders / "cache/mqtui/calibration").iterdir()
    cached.write_bytes(cached.read_bytes()[:-8] + ((int(first[-1, -1]) + 1) % 256).to_bytes(8, "little"))
    assert torch.equal(tokens(reader, samples=2, sequence_length=8), first)


@pytest.mark.parametrize("vocabulary", [1, 5, 64, 1000])
def test_a_draw_is_the_inverse_of_the_cumulative_distribution(vocabulary):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(3, (500, vocabulary), generator=generator).float()
    weights[:, vocabulary // 2] += 1
    uniform = torch.rand(500, 1, generator=generator).index_fill_(0, torch.tensor(0), 1.0)
    expected = torch.searchsorted(weights.cumsum(-1), uniform * weights.sum(-1, keepdim=True))
    assert sampling.draw(weights, uniform).equal(expected)


def test_the_builtin_text_has_prose_code_and_chats(reader):
    events = []
    text = "".join(byte_tokenizer().batch_decode(tokens(reader, events, data="Builtin", samples=400)))
    assert "<assistant>" in text and "    def " in text and "的" in text
    assert not events


def test_the_builtin_text_shares_no_sentence_with_the_text_that_scores_candidates():
    def sentences(text):
        return {sentence for sentence in re.split(r"[.\n]\s*", text) if len(sentence) > 50}

    builtin = "\n".join(
        path.read_text(encoding="utf-8") for path in Path(sampling.__file__).parent.glob("text/*")
    )
    scored = Path(options.__file__).with_name("default_text.toml").read_text(encoding="utf-8")
    assert len(sentences(builtin)) > 1000
    assert not sentences(builtin) & sentences(scored)


def test_a_model_larger_than_memory_gets_the_builtin_text_whatever_is_cached(reader, monkeypatch):
    size, events = {"samples": 2, "sequence_length": 9}, []
    sampled, builtin = tokens(reader, **size), tokens(reader, data="builtin", **size)
    monkeypatch.setattr("mqtui.engine.calibration.data.memory_of", lambda _: Memory(1000, 1000))
    assert tokens(reader, events, **size).equal(builtin) and not builtin.equal(sampled)
    assert "built-in text instead" in events[0].message
