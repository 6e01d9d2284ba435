import asyncio
import io
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.commands import group, quantize
from transformers import AutoTokenizer, ViTConfig, ViTModel

from mqtui.engine.evaluation.conversation import Conversation
from mqtui.engine.hardware import memory
from mqtui.engine.model.runner import Runner
from mqtui.engine.model.streamed import StreamedModel
from mqtui.events import Message, Ready, Token
from mqtui.jobs.chat import ChatRequest
from mqtui.jobs.history import load_jobs
from mqtui.jobs.process import run_worker

TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }};{% endfor %}a:"


def with_template(folder, template=TEMPLATE):
    (folder / "chat_template.jinja").write_text(template)
    return folder


def save(family, folder, **settings):
    """In fp32, so that a cache does not tip close choices. Large weights make the context matter."""
    return with_template(tiny.save(family, folder, torch.float32, initializer_range=0.2, **settings))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save("llama", tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def chat(cli, monkeypatch):
    def chat(source, typed, *flags, terminal=False):
        keyboard = io.TextIOWrapper(io.BytesIO(typed if isinstance(typed, bytes) else typed.encode()))
        keyboard.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", keyboard)
        return cli("chat", source, "--max-new-tokens", 6, *flags)

    return chat


@pytest.fixture
def prompts(monkeypatch):
    """For each answer, its prompt's text and how many of its tokens were already in the cache."""
    seen, generate = [], Runner.generate

    def watched(self, rows, **options):
        cache = options.get("past_key_values")
        text = AutoTokenizer.from_pretrained(self.checkpoint.name).decode(rows[0])
        seen.append(SimpleNamespace(text=text, cached=cache.get_seq_length() if cache else 0))
        return generate(self, rows, **options)

    monkeypatch.setattr(Runner, "generate", watched)
    return seen


def stock_answers(folder, lines):
    tokenizer, model, turns = AutoTokenizer.from_pretrained(folder), tiny.load(folder), []
    for line in lines:
        turns.append({"role": "user", "content": line})
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        answer = model.generate(asked, max_new_tokens=6, do_sample=False)[0, asked.shape[1] :]
        turns.append(
            {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True).strip()}
        )
    return [turn["content"] for turn in turns[1::2]]


def answers(outcome, side="quantized"):
    return [turn[side] for turn in outcome.json["turns"]]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
def test_many_turns_are_those_of_stock_transformers(family, chat, tmp_path):
    folder, lines = save(family, tmp_path / family), ["Hi", "And then?", "Hi"]
    expected = stock_answers(folder, lines)
    assert answers(chat(folder, "Hi\n\nAnd then?\r\nHi", "--json")) == expected
    assert expected[0] != expected[2]


def test_the_weights_and_the_earlier_turns_are_read_once(model, chat, prompts, monkeypatch):
    read, fill = [], StreamedModel._fill
    monkeypatch.setattr(StreamedModel, "_fill", lambda self, own: read.extend(own.targets) or fill(self, own))
    assert chat(model, "Hi\nMore\n/clear\nMore\n", "--system", "Be brief").code == 0
    assert read and len(read) == len(set(read))
    assert prompts[1].cached >= len("s:Be brief;u:Hi;a:") and prompts[2].text == "s:Be brief;u:More;a:"
    assert not load_jobs()


def test_the_original_answers_beside_it_in_a_conversation_of_its_own(model, chat, tmp_path):
    output = quantize(model, tmp_path / "out", group("linear", "W4A16", group_size=32))
    both = chat(output, "Hi\nMore\n", "--original", "--json")
    assert answers(both, "original") == stock_answers(model, ["Hi", "More"])
    assert answers(both) == stock_answers(output, ["Hi", "More"]) != answers(both, "original")
    assert chat(output, "Hi\n", "--against", model).out.count(":\n") >= 2
    refused = chat(model, "Hi\n", "--original", "--json")
    assert (refused.code, refused.json["problems"][0]["code"]) == (2, "no-original")


def test_an_answer_is_streamed_as_text_and_ends_before_the_users_turn(llama, chat, prompts, monkeypatch):
    script = "[red]\x1b[2J\rok\n\nUser: more"
    monkeypatch.setattr(Conversation, "_decoded", lambda _, tokens: script[: 4 * len(tokens)])
    outcome = chat(llama, b"Hi \xff\nMore\n")
    assert outcome.out == "[red]\\x1b[2J\\rok\n\n" * 2 and "no chat template" in outcome.err
    assert prompts[0].text.startswith("User: Hi ") and prompts[1].text.endswith(
        "ok\n\nUser: More\n\nAssistant:"
    )


def test_the_oldest_turns_make_room_and_a_message_that_cannot_fit_is_refused(chat, prompts, tmp_path):
    folder = save("llama", tmp_path / "short", max_position_embeddings=64)
    outcome = chat(folder, f"{'1' * 30}\n{'2' * 30}\n{'3' * 70}\nEnd\n", "--system", "S", "--json")
    assert prompts[1].text == f"s:S;u:{'2' * 30};a:" and "outgrown" in outcome.err
    assert [turn["prompt"][0] for turn in outcome.json["turns"]] == ["1", "2", "E"]
    assert (outcome.code, outcome.json["problems"][0]["code"]) == (2, "sequence-too-long")


def test_ctrl_c_stops_the_answer_and_the_conversation_goes_on(model, chat, monkeypatch):
    text_of, handler = Conversation.text_of, signal.default_int_handler
    signal.signal(signal.SIGINT, handler)  # a test run in the background inherits none

    def interrupted(self, tokens):
        if len(tokens) == 2 and not self.turns:
            signal.raise_signal(signal.SIGINT)
        return text_of(self, tokens)

    monkeypatch.setattr(Conversation, "text_of", interrupted)
    outcome = chat(model, "Hi\nMore\n/exit\nUnread\n", "--json", terminal=True)
    (whole,), (stopped, later) = stock_answers(model, ["Hi"]), answers(outcome)
    assert outcome.code == 0 and whole.startswith(stopped) and whole != stopped and later
    assert signal.getsignal(signal.SIGINT) is handler
    assert chat(model, "Hi\n").code == 130


def test_a_model_larger_than_memory_answers_from_disk(model, chat, monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=9, total=9))
    outcome = chat(model, "Hi\nMore\n", "--json")
    assert "read from disk" in outcome.err and answers(outcome) == stock_answers(model, ["Hi", "More"])


def test_a_template_that_takes_only_lists_of_parts_gets_the_message(model, chat, prompts, tmp_path):
    template = (
        "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endfor %}:"
    )
    assert chat(with_template(shutil.copytree(model, tmp_path / "parts"), template), "Hi\n").code == 0
    assert prompts[0].text == "Hi:"


def test_a_run_says_how_to_talk_to_its_result(model, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mqtui.engine.evaluation.smoke._TOKENS", 32)
    outcome = cli(
        "run", "w8a8", "--model", model, "--output", tmp_path / "my out", "--set", "smoke.max_new_tokens=1"
    )
    assert f"mqtui chat '{tmp_path}/my out'" in outcome.out


def test_an_encoder_decoder_answers_each_message_alone(chat, prompts, tmp_path):
    assert chat(tiny.save("t5", tmp_path / "t5"), "Hi\nMore\n").code == 0
    assert [prompt.text for prompt in prompts] == ["Hi", "More"]


def test_what_cannot_chat_is_refused_with_the_reason(model, chat, tmp_path):
    assert "is not a chat model" in chat(tiny.save("bert", tmp_path / "bert"), "Hi\n").err
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    ViTModel(ViTConfig(**sizes)).save_pretrained(tmp_path / "vit")
    assert "takes no text" in chat(tmp_path / "vit", "Hi\n").err
    strict = with_template(
        shutil.copytree(model, tmp_path / "strict"), "{{ raise_exception('No system role') }}"
    )
    refused = chat(strict, "Hi\n", "--system", "S")
    assert refused.code == 2 and "No system role" in refused.err and "--system" in refused.err
    assert chat(model, "Hi\n", "--max-new-tokens", 0).code == 2


@pytest.mark.slow
async def test_a_worker_holds_the_same_conversation(model):
    messages, events = asyncio.Queue(), []
    for kind, text in (
        ("say", "Never"),
        ("stop", ""),
        ("clear", ""),
        ("say", "Hi"),
        ("say", "More"),
        ("end", ""),
    ):
        messages.put_nowait(Message(kind=kind, text=text))
    result = await run_worker(ChatRequest(model=str(model), max_new_tokens=6), events.append, messages)
    assert [turn.quantized for turn in result.turns] == ["", *stock_answers(model, ["Hi", "More"])]
    assert sum(isinstance(event, Ready) for event in events) == 5
    assert [event.text for event in events if isinstance(event, Token)][-1] == result.turns[-1].quantized
