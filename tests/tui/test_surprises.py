"""Nothing is lost unasked, and nothing that the app says misleads."""

import asyncio
import shutil

import pytest
from support import adapters
from support.commands import group, quantize, write_preset

from mqtui.jobs.history import load_jobs
from mqtui.preset.files import build_preset, load_preset
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.edits import edit_text


@pytest.fixture
def preset(llama, tmp_path):
    return write_preset(tmp_path / "p.toml", group("linear", "W8A8"), group("mlp", "W4A16"), model=str(llama))


async def test_copying_the_command_does_not_overwrite_the_preset_unasked(start, preset):
    before = preset.read_text()
    async with start(preset) as user:
        await user.press("2 d y")
        await user.sees("Save first?")
        await user.press("escape")
        assert preset.read_text() == before and not user.app.clipboard
        await user.press("y right enter")
        await user.until(lambda: user.app.clipboard)
    assert len(load_preset(preset).groups) == 1


async def test_another_preset_asks_first_and_does_not_inherit_the_file(start, preset, llama, tmp_path):
    before = preset.read_text()
    other = write_preset(tmp_path / "other.toml", group("mlp", "MXFP8"))
    async with start(preset) as user:
        for answer in ("escape", "enter"):
            await user.press("p e l s e enter")
            await user.sees("Copy a recipe")
            await user.fill(other)
            await user.press("enter")
            await user.sees("Replace the open preset?")
            assert len(user.preset.groups) == 2
            await user.press(answer)
        await user.sees("MXFP8", "· other")
        assert "unsaved" not in user.text
        await user.press("ctrl+s")
        await user.sees("Its file:", "other.toml")
        await user.press("n e w enter")
        await user.sees("new.toml ")
        await user.press("u")
        await user.sees("p.toml ", "W8A8")
        assert user.notices == "Undid taking the preset new."
        await user.press("U")
        await user.sees("new.toml ")
    assert preset.read_text() == before and load_preset("new.toml").model == str(llama)


async def test_forgetting_a_job_asks(start, llama, tmp_path):
    quantize(llama, tmp_path / "out", group("mlp", "W8A8"))
    async with start(llama) as user:
        await user.press("7 d")
        await user.sees("Forget the job?")
        await user.press("enter")
        assert len(load_jobs()) == 1
        await user.press("d right enter")
        await user.sees("No jobs yet")
    assert not load_jobs() and (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("output", ["source", "source/inside", "stranger"])
async def test_run_advises_replace_only_where_that_would_work(
    start, llama, tmp_path, output, no_device_search
):
    quantize(llama, tmp_path / "source", group("attention", "W8A8"))
    shutil.copytree(llama, tmp_path / "stranger")
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model="source", output=output)
    async with start(preset) as user:
        await user.press("ctrl+r")
        await user.sees("✗")
        words = " ".join(user.app.screen.query_one("#outcome").content.plain.split())
        assert "Run › Output" in words and "Run › Replace" not in words


async def test_an_opened_result_says_what_it_is(start, llama, tmp_path):
    async with start(quantize(llama, tmp_path / "out", group("mlp", "W8A8"))) as user:
        await user.sees("Quantized: 6 modules in W8A8", "publish it")
        assert "Nothing is quantized" not in user.text


async def test_ctrl_c_names_the_key_that_quits_in_plain_words(start, llama):
    async with start(llama) as user:
        await user.press("ctrl+c")
        assert user.notices == "Press ctrl+q to quit."


async def test_undo_and_redo_say_what_they_did(start, preset):
    async with start(preset) as user:
        await user.press("2 j d u")
        assert user.notices == "Undid deleting group 2 (mlp: W4A16 g128 mse)."
        await user.press("U")
        assert user.notices == "Redid deleting group 2 (mlp: W4A16 g128 mse)."


MLP, ATTENTION = group("mlp", "W8A8"), group("attention", "W8A8")


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ({"group": [MLP, MLP, ATTENTION]}, "adding group 2 (mlp: W8A8 channel auto)"),
        ({"group": [ATTENTION]}, "deleting group 1 (mlp: W8A8 channel auto)"),
        ({"group": [MLP, group("attention", "W4A16")]}, "changing group 2 (to attention: W4A16 g128 auto)"),
        ({"group": [ATTENTION, MLP]}, "swapping groups 1 and 2"),
        ({"group": []}, "replacing the groups"),
        ({"exclude": ["x"], "kv_cache": "fp8"}, "excluding x and changing the KV cache"),
    ],
)
def test_every_kind_of_edit_has_its_words(after, words):
    before = {"group": [MLP, ATTENTION]}
    assert edit_text(build_preset(before), build_preset(before | after)) == words


@pytest.mark.parametrize("named", ["/no/such/folder", "./moved", "looks-like/a-hub-id"])
async def test_a_preset_whose_model_has_moved_asks_where_it_is(start, llama, tmp_path, named):
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=named)
    async with start(preset, wait="Where is the model") as user:
        await user.fill(tmp_path / "wrong")
        await user.press("enter")
        await user.sees("✗", "exist.")  # a long path may wrap anywhere
        await user.fill(llama)
        await user.press("enter")
        await user.sees("p.toml*", "W8A8")
        await user.press("ctrl+s")
        await user.sees("p.toml ")
    assert load_preset(preset).model == str(llama)


async def test_a_result_whose_model_has_moved_asks_too(start, llama, tmp_path, no_device_search):
    quantize(shutil.copytree(llama, tmp_path / "here"), tmp_path / "out", group("mlp", "W8A8"))
    (tmp_path / "here").rename(tmp_path / "there")
    async with start() as user:
        await user.press("ctrl+l r")
        await user.sees("Where is the model")
        await user.fill("there")
        await user.press("enter")
        await user.sees("Free disk", "mlp: W8A8")


async def test_only_what_cannot_be_had_again_is_asked_about(start, llama):
    async with start(llama) as user:
        for preset, scheme in (("w 8 a 8", "W8A8"), ("w 8", "W8A16")):
            await user.press(f"p {preset} enter")
            await user.sees(f"BF16 → {scheme}")
        await user.press("x p enter")
        await user.sees("Replace the open preset?", "Save first")
        await user.press("escape u ctrl+q")
        await user.until(lambda: user.app.return_code == 0)


async def test_a_preset_whose_adapter_has_moved_asks_for_that(start, llama, tmp_path, no_device_search):
    adapters.save_adapter(llama, tmp_path / "tuned", target_modules=["q_proj"])
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama), adapter="./moved")
    async with start(preset, wait="Where is the adapter") as user:
        await user.sees("tuned")
        await user.fill("tuned")
        await user.press("enter")
        await user.sees("p.toml*")
        assert user.app.main.draft.checkpoint.adapter.name == user.preset.adapter == str(tmp_path / "tuned")


@pytest.mark.parametrize(
    ("key", "dialog"), [("ctrl+r", "run"), ("P", "publish"), ("f", "fit"), ("w", "target")]
)
async def test_an_answer_that_comes_while_its_dialog_closes_is_dropped(
    start, preset, llama, tmp_path, monkeypatch, key, dialog
):
    quantize(llama, tmp_path / "out", group("mlp", "W8A8"))
    asked, closing = asyncio.Event(), asyncio.Event()

    async def late(function, *arguments):
        asked.set()
        await closing.wait()
        return function(*arguments)

    async def on_unmount(self):  # its widgets are gone, but Textual has not cancelled its workers yet
        closing.set()
        while any(worker.node is self and not worker.is_finished for worker in self.workers):
            await asyncio.sleep(0.01)

    monkeypatch.setattr(f"mqtui.tui.dialogs.{dialog}.in_thread", late)
    monkeypatch.setattr("mqtui.tui.app.run_worker", lambda request: late(lambda: {"cpu": "the processor"}))
    monkeypatch.setattr(Form, "on_unmount", on_unmount, raising=False)
    async with start(preset) as user:
        await user.press(key)
        await user.until(asked.is_set)
        await user.press("escape")
        await user.until(closing.is_set)
        await user.pilot.pause()
        assert user.app.screen is user.app.main
