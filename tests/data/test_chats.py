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
        "functions": [TOOL | {"parameters": {"type": "object", "properties": {"other": None}}}],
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


HI, HO = turn("user", "Hi"), turn("assistant", "Ho")
LAYOUTS = {
    "preference": {"prompt": "Hi", "chosen": "Ho", "rejected": "No"},
    "preference in turns": {"prompt": [HI], "chosen": [HO], "rejected": [turn("assistant", "No")]},
    "preference with the prompt again": {"prompt": "Hi", "chosen": [HI, HO]},
    "preference without a prompt": {"chosen": json.dumps([HI, HO])},
    "preference in ShareGPT": {"conversations": shared(("human", "Hi")), "chosen": shared(("gpt", "Ho"))[0]},
    "a prompt made of its question": {"question": "Hi", "prompt": [HI], "answer": "Ho"},
    "math": {"problem": "Hi", "solution": "Ho", "answer": "7"},
    "aya": {"inputs": "Hi", "targets": "Ho"},
    "squad": {"question": "Hi", "answers": {"text": ["Ho", "Ha"], "answer_start": [1, 2]}},
    "nemotron": {"input": [HI], "output": "Ho", "reasoning": "off"},
    "lima": {"conversations": ["Hi", "Ho"]},
    "chat": {"chat": [HI, HO], "tools": "null"},
    "parts with values": [turn("user", [{"type": "text", "value": "Hi"}]), HO],
    "sharegpt": {"conversations": shared(("human", "Hi"), ("chatgpt", "Ho"))},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_public_data_sets_give_the_whole_chat(name):
    assert parse_document(Record.of("", LAYOUTS[name])).content.turns == [HI, HO]


def test_a_context_calls_transcripts_and_captions_are_kept(tmp_path):
    def content(**fields):
        return parse_document(Record("", lambda: fields, tmp_path)).content

    assert content(instruction="A", context="B", response="Ho").turns == [turn("user", "A\n\nB"), HO]
    assert content(query="B", context="A", answer=0).turns == [turn("user", "A\n\nB"), turn("assistant", "0")]
    turns = content(query="Hi", answers=json.dumps(CALLS), tools=json.dumps([TOOL])).turns
    assert [call["function"] for call in turns[1]["tool_calls"]] == CALLS
    assert content(chosen="Human: Hi", rejected="No") == content(article="Human: Hi") == "Human: Hi"
    assert content(messages=[turn("user", [{"type": "text", "text": None}])]).turns == [turn("user", "")]
    assert content(image="a.png", caption=["Ho", "Ha"]).turns[1] == HO


def test_mistrals_template_gets_the_end_of_a_longer_id(processor):
    template = (
        "{% set id = messages[0].tool_calls[0].id %}{{ raise_exception('') if id|length != 9 }}"
        "{{ id }}={{ messages[1].tool_call_id }}" + TEMPLATE
    )
    asking = turn("assistant", None, tool_calls=[{"id": "call_0123456789", "function": CALLS[0]}])
    chat = [asking, turn("tool", "2", tool_call_id="call_0123456789")]
    assert rendered(processor(template), chat).startswith("123456789=123456789<")


def test_a_system_prompt_that_goes_into_the_last_request_is_kept_once_that_is_answered(processor):
    template = (
        "{% for turn in messages if turn.role != 'system' %}<{{ turn.role }}>"
        "{{ messages[0].content if loop.last and turn.role == 'user' and messages[0].role == 'system' }}"
        "{{ turn.content }}{% endfor %}"
    )
    chat = [turn("system", "Brief. "), HI, HO, HI, HO]
    assert rendered(processor(template), chat) == "<user>Hi<assistant>Ho<user>Brief. Hi<assistant>Ho"


def test_a_template_like_deepseeks_gets_arguments_as_a_string(processor):
    template = (
        "{% for turn in messages %}{{ turn.content }}{% for call in turn.tool_calls %}"
        "{{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    assert rendered(processor(template), [HI, calling(CALLS[:1])]) == f"Hifind{AS_STRINGS[0]['arguments']}"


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
        (TEMPLATE, [turn("user", [{"type": "text", "words": "Hi"}])], "a message without text"),
        (TEMPLATE, {"messages": PLAIN, "videos": ["a.mp4"]}, '"videos"'),
        (TEMPLATE, {"messages": PLAIN, "audio": {"path": "a.wav"}}, '"audio"'),
        (TEMPLATE, {"system": "Be brief", "chat": "USER: Hi"}, "fields are system.*chat"),
    ],
)
def test_what_the_model_would_not_see_names_its_record(template, record, message, processor):
    with pytest.raises(InputError, match=f"^record 7 .*{message}"):
        rendered(processor(template), record)


def test_calls_are_scored_and_their_results_are_not(processor):
    tokens, scored = chat_tokens(processor(), parse_document(Record.of("", PLAIN)).content, 500)
    text = byte_tokenizer().decode([tokens[at] for at in scored])
    assert text.startswith("Look|<find>") and text.endswith("('near', None)]Three") and "tool" not in text


def test_a_result_inside_the_turn_of_its_call_is_not_scored(processor):
    template = (
        "{% for turn in messages if turn.role != 'tool' %}<{{ turn.role }}>{{ turn.content }}"
        "{{ turn.tool_calls[0].function.name + messages[loop.index].content if turn.tool_calls }}{% endfor %}"
    )
    chat = parse_document(Record.of("", [HI, calling(CALLS[:1]), turn("tool", "2"), HO])).content
    tokens, scored = chat_tokens(processor(template), chat, 500)
    assert byte_tokenizer().decode([tokens[at] for at in scored]) == "findHo"
