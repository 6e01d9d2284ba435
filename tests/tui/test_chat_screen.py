"""Chat in the app. The real chat runs on a thread here, and in a worker in the whole path's test."""

import asyncio
import shutil

import pytest
from support.commands import group, quantize

from mqtui.events import Message
from mqtui.text import printable

TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }};{% endfor %}a:"


@pytest.fixture
def chats(monkeypatch):
    """The result of each chat that has ended. Each loads its models once."""
    results = []

    async def on_a_thread(request, emit, messages):
        loop, request = asyncio.get_running_loop(), request.model_copy(update={"max_new_tokens": 4})
        work = loop.run_in_executor(None, request.run, lambda event: loop.call_soon_threadsafe(emit, event))
        work.add_done_callback(lambda done: results.append(done.result()))
        try:
            while True:
                request.tell(await messages.get())
        finally:
            request.tell(Message(kind="end"))

    monkeypatch.setattr("mqtui.tui.screens.chat.run_worker", on_a_thread)
    return results


async def test_a_chat_has_many_turns_and_can_have_the_original_beside_it(start, llama, tmp_path, chats):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    quantize(source, tmp_path / "out", group("mlp", "W8A8"))
    async with start() as user:
        await user.press("ctrl+l t")
        for message in ("[b]one", "two"):
            await user.fill(message)
            await user.press("enter")
            await user.sees_whole("Chat with out", f"› {message}", "New chat")
        shown = [answer.content.plain for answer in user.app.screen.query(".answers Static")]
        await user.press("ctrl+o")
        await user.sees_whole("forgets this conversation")
        await user.press("right enter")
        await user.sees("A new conversation")
        await user.press("3 enter")
        await user.sees_whole("Quantized", "Original", "A new conversation", "New chat")
        await user.press("escape")
        await user.until(lambda: len(chats) == 2)
    alone, beside = (chat.turns for chat in chats)
    assert [turn.prompt for turn in alone] == ["[b]one", "two"] and alone[0].original is None
    assert shown == [printable(turn.quantized.strip()) for turn in alone]
    assert beside[0].prompt == "3" and beside[0].original is not None
