"""What mqtui writes into self-sampled text."""

import re

import pytest
from support.families import BYTE_VOCABULARY
from support.tiny import byte_tokenizer

from mqtui.engine.calibration.scripts import write_scripts


def texts(tokenizer, draws, vocabulary=BYTE_VOCABULARY, rows=6):
    """Rows from a model that always draws these tokens."""
    readers = [script.reader() for script in write_scripts(tokenizer, vocabulary, (rows, len(draws)), 0)]
    return tokenizer.batch_decode([[read(drawn) for drawn in draws] for read in readers])


def test_a_turn_that_the_model_ends_is_followed_by_the_templates_next():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    draws = tokenizer.encode("xxxxx<end>" * 20)
    chat = texts(tokenizer, draws, BYTE_VOCABULARY + 1)[1]
    roles = [part.partition(">")[0] for part in chat.split("<")[1:5]]
    assert roles == ["user", "assistant", "user", "assistant"] and "<end>" not in chat


def test_a_request_that_the_model_never_ends_is_cut_short():
    tokenizer = byte_tokenizer()
    assert "x" * 32 + "<assistant>xxx" in texts(tokenizer, tokenizer.encode("x" * 80))[1]


def test_a_template_that_states_the_date_gives_the_same_text_every_day():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    assert texts(tokenizer, [0] * 64)[1].startswith("01 Jan 2026<user>")


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ raise_exception('a system prompt must come first') }}",
        "{{ messages[0].content[0].text + 1 }}",
        "{{ messages[-1].content }}",
        "{{ 'A long system prompt. ' * 9 }}{% for message in messages %}{{ message.content }}{% endfor %}",
    ],
    ids=["none", "refuses", "wants parts", "drops turns", "fills the row"],
)
def test_without_a_usable_template_the_model_writes_those_rows_itself(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    assert texts(tokenizer, tokenizer.encode("x" * 40))[1][1:] == "x" * 39


def test_no_token_lies_beyond_the_models_embedding():
    for script in write_scripts(byte_tokenizer(), 70, (24, 64), 0):
        assert max(map(script.reader(), [0] * 64)) < 70


AGENTIC = (
    "{% for tool in tools or [] %}<tools>{{ tool | tojson }}{% endfor %}"
    "{% for turn in messages %}<{{ turn.role }}>"
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(("length", "lists_tools"), [(256, False), (512, True)])
def test_chats_have_reasoning_and_tool_calls_where_the_template_has_them(length, lists_tools):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = AGENTIC
    rows = texts(tokenizer, tokenizer.encode("x" * length), rows=9)
    assert "<think>" not in rows[1] and "<call>" not in rows[1]
    assert re.fullmatch(r"<user>.+<assistant><think>x+</think>x+", rows[4], re.DOTALL)
    assert re.search(r'<assistant><call>{"name": "search".+<tool>.+x<assistant>x', rows[8])
    assert rows[8].startswith("<tools>") == lists_tools


def test_reasoning_is_opened_where_only_the_generation_prompt_has_it():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template += "{{ '<assistant><think>' if add_generation_prompt }}"
    assert "<assistant><think>xxx" in texts(tokenizer, tokenizer.encode("x" * 128))[4]
