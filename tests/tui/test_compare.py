"""From marked results to a repaired preset, by keys at 80×24, with a real worker."""

import pytest
from support.commands import group, quantize


@pytest.mark.slow
async def test_mark_compare_leave_come_back_and_repair(start, llama, tmp_path):
    narrow = group("mlp", format="int3", strategy="group", group_size=128, layers="1")
    quantize(llama, tmp_path / "[red]rough", group("linear", "W8A16"), narrow)
    quantize(llama, tmp_path / "fine", group("linear", "W8A16"))
    async with start(llama) as user:
        await user.press("ctrl+l")
        await user.sees("fine", "[red]rough")
        await user.press("space space C")
        await user.sees("Candidates", "Tokens")
        await user.fill("absent.txt")
        await user.press("enter")
        await user.sees("does not")
        await user.fill("")
        await user.press("down 6 x enter")
        await user.sees("not a whole number")
        await user.press("backspace backspace 1 5 0 0 enter")
        await user.sees("leaves it running")
        await user.press("escape")
        (job,) = user.app.queue.active
        await user.until(lambda: not job.is_active)
        assert job.state == "done", job.cause

        user.app.screen.show_job(job)
        await user.press("o")
        await user.sees_whole("1,500 tokens", "1 fine", "2 [red]rough", "●", "fine is better than [red]rough")
        await user.press("down right")
        await user.sees(": KL 0.")
        await user.press("4")
        await user.sees("capital of France", "[red]rough: ")
        await user.press("5")
        await user.sees_whole("Schemes and methods", "prose (", "code (")
        await user.press("s enter")
        await user.until((tmp_path / "comparison.html").exists)
        await user.press("3")
        await user.sees_whole("Layer 1 makes", "W3A16", "Error Share  Schemes")
        await user.press("r")
        await user.until(lambda: len(user.preset.groups) == 3)
        added = user.preset.groups[-1]
        assert (added.select, added.layers, added.format) == (("mlp",), "1", "int8")
        assert user.app.main.draft.checkpoint.name == str(llama)
