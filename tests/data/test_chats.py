"""Each spelling of a chat gives the text that transformers renders from the plain one."""

import json
import os
import subprocess

import pytest
from support.tiny import byte_tokenizer

from mqtui import open_checkpoint
from mqtui.data.documents import parse_document
from mqtui.data.records import Record
from mqtui.engine.evaluation.chats import chat_tokens
from mqtui.engine.model.processor import Processor
from mqtui.errors import InputError

# Like Qwen's, it wants arguments as a mapping and passes over the roles that it lacks.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{{ '/think' if enable_thinking }}"
    "{% for turn in messages if turn.role in ('system', 'user', 'assistant', 'tool') %}<{{ turn.role }}>"
    "{{ turn.reasoning_content }}|{{ turn.content }}{% for call in turn.tool_calls or [] %}"
    "<{{ call.function.name }}>{{ call.function.arguments | items | list }}{% endfor %}{% endfor %}"
)
TOOL = {"name": "find", "description": "Finds", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]
CALLS = [{"name": "find", "arguments": {"word": word, "near": None}} for word in ("gull", "tern")]


def turn(role, content, **more):
    return {"role": role, "content": content} | more


def calling(functions, content="", **more):
    calls = [{"id": f"call{at}", "type": "function", "function": own} for at, own in enumerate(functions)]
    return turn("assistant", content, tool_calls=calls, **more)


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


PLAIN = [turn("system", "Be brief"), turn("user", "Birds?\nNow"), calling(CALLS, reasoning_content="Look")]
PLAIN += [turn("tool", '{"n": 1}'), turn("tool", "2"), turn("assistant", "Three")]
AS_STRINGS = [own | {"arguments": json.dumps(own["arguments"])} for own in CALLS]
PARTS = [{"type": "text", "text": "Birds?"}, {"type": "text", "text": "Now"}]
OPENAI = [turn("developer", "Be brief"), turn("user", PARTS), calling(AS_STRINGS, None, reasoning="Look")]
OPENAI += [turn("tool", '{"n": 1}', tool_call_id="call0")]
OPENAI += [turn("tool", [{"type": "text", "text": "2"}], tool_call_id="call1"), turn("assistant", "Three")]
ASKED, ANSWERED = (
    ("human", "Birds?\nNow"),
    [("observation", {"n": 1}), ("observation", "2"), ("gpt", "Three")],
)
THOUGHT = "<think>\nLook\n</think>\n\n"
SPELLINGS = {
    "openai": {"messages": OPENAI, "tools": TOOLS},
    "cells": {"Messages": json.dumps(OPENAI), "tools": json.dumps(TOOLS), "documents": ""},
    "sharegpt": {
        "conversations": shared(ASKED, ("function_call", THOUGHT + json.dumps(CALLS)), *ANSWERED),
        "system": "Be brief",
        "tools": json.dumps([TOOL]),
    },
    "a turn a call": {
        "conversations": shared(
            ("system", "Be brief"),
            ASKED,
            ("tool_call", f"{THOUGHT}<tool_call>{json.dumps(CALLS[0])}</tool_call>"),
            ("tool_call", json.dumps(AS_STRINGS[1])),
            *ANSWERED,
        ),
        "functions": [TOOL],
    },
}


@pytest.fixture
def processor(llama):
    def processor(template=TEMPLATE):
        (tokenizer := byte_tokenizer()).chat_template = template
        return Processor(open_checkpoint(llama), tokenizer)

    return processor


def rendered(processor, record):
    processor.check(document := parse_document(Record.of("record 7", record)))
    return processor.text(document.content)


@pytest.mark.parametrize("name", SPELLINGS)
def test_tool_calls_and_reasoning_reach_the_template(name, processor):
    expected = processor().tokenizer.apply_chat_template(PLAIN, tools=TOOLS, tokenize=False)
    assert rendered(processor(), SPELLINGS[name]) == expected and "Look|<find>" in expected


@pytest.mark.slow
def test_vllm_gives_the_template_the_same_messages(processor):
    if not (python := os.environ.get("MQTUI_VLLM_PYTHON")):
        pytest.skip("set MQTUI_VLLM_PYTHON to run it")
    script = """
import json, sys
from unittest.mock import MagicMock
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import _convert_developer_to_system
messages = parse_chat_messages(json.load(sys.stdin), MagicMock(multimodal_config=None), "string")[0]
print(json.dumps(_convert_developer_to_system(messages)))
"""
    done = subprocess.run([python, "-c", script], input=json.dumps(OPENAI), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    served = processor().tokenizer.apply_chat_template(
        json.loads(done.stdout.splitlines()[-1]), tokenize=False
    )
    assert rendered(processor(), OPENAI) == served


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True, "tokenize": True}}, "/think<user>"),
        ({"chat_template_kwargs": '{"enable_thinking": true}'}, "/think<user>"),
        ({"enable_thinking": "False", "turn": 1, "tools": "[]"}, "<user>"),
        ({"reasoning_effort": "high"}, "/think<user>"),
        ({"documents": [{"text": "Gulls"}]}, '[{"text": "Gulls"}]<user>'),
        ({"history": [["A", "B"]], "reasoning": "Hm"}, "<user>|A<assistant>|B<user>|Hi<assistant>Hm|Ho"),
    ],
)
def test_the_template_takes_the_other_fields_that_it_knows(fields, start, processor):
    assert rendered(processor(), {"prompt": "Hi", "response": "Ho", "user": "ada"} | fields).startswith(start)


def test_a_template_that_takes_only_parts_gets_them(processor):
    template = (
        "{% for turn in messages %}{% for part in turn.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    )
    assert (
        rendered(processor(template), [turn("user", PARTS), turn("assistant", "Ho")]) == "[Birds?][Now][Ho]"
    )


def test_calls_get_ids_where_the_template_needs_them(processor):
    template = TEMPLATE + "{{ messages[2].tool_calls[1].id }}={{ messages[4].tool_call_id }}"
    assert rendered(processor(template), SPELLINGS["sharegpt"]).endswith("c00002001=c00002001")


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (TEMPLATE, [turn("user", "Hi"), turn("critic", "Hi")], "turn 2, whose role is 'critic'"),
        (TEMPLATE.replace(", 'tool'", ""), PLAIN, "turn 4, whose role is 'tool'"),
        (
            TEMPLATE.replace("turn.tool_calls or []", "(turn.tool_calls or [])[:1]"),
            PLAIN,
            "a tool call in turn 3",
        ),
        (TEMPLATE, [calling([{"name": "find", "arguments": "{word"}])], "arguments that are no JSON object"),
        (TEMPLATE, shared(("function_call", "find()")), "tool call that is not JSON"),
        (TEMPLATE, {"messages": PLAIN, "tools": "find"}, "tools that are not"),
        (TEMPLATE, [turn("user", [{"type": "input_audio"}])], "part of the type 'input_audio'"),
        (TEMPLATE, {"messages": PLAIN, "videos": ["a.mp4"]}, '"videos"'),
    ],
)
def test_what_the_model_would_not_see_names_its_record(template, record, message, processor):
    with pytest.raises(InputError, match=f"^record 7 .*{message}"):
        rendered(processor(template), record)


def test_calls_are_scored_and_their_results_are_not(processor):
    tokens, scored = chat_tokens(processor(), parse_document(Record.of("", PLAIN)).content, 500)
    text = byte_tokenizer().decode([tokens[at] for at in scored])
    assert text.startswith("Look|<find>") and text.endswith("('near', None)]Three") and "tool" not in text
