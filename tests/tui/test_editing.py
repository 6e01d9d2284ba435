import shlex
from contextlib import nullcontext

import pytest
from support import twins
from support.commands import group, write_preset
from textual.events import Key

from mqtui.locations import presets_folder
from mqtui.preset.files import load_preset, save_preset


@pytest.fixture
def preset(llama, tmp_path):
    return write_preset(tmp_path / "p.toml", group("linear", "W8A8"), group("mlp", "W4A16"), model=str(llama))


def schemes(user):
    return [each.scheme for each in user.preset.groups]


async def test_groups_reorder_delete_exclude_undo_and_redo(start, preset):
    async with start(preset) as user:
        await user.press("2 J")
        assert schemes(user) == ["W4A16", "W8A8"]
        await user.sees("Problems 1")
        await user.press("d")
        assert schemes(user) == ["W4A16"]
        await user.press("1 j j j j x")
        assert user.preset.exclude == ("model.layers.*.mlp.down_proj",)
        await user.sees("excluded by")
        await user.press("u u u")
        await user.sees("p.toml ")
        await user.press("U")
        assert schemes(user) == ["W4A16", "W8A8"]


async def test_the_editor_follows_each_key_and_esc_changes_nothing(start, llama):
    async with start(llama) as user:
        await user.press("a up m l")
        await user.sees("'ml' matches no module")
        await user.press("p")
        await user.sees("6 modules", "vllm ✓")
        await user.press("down down down down right down 9 minus 1 enter")
        await user.sees("the range runs backwards")
        await user.press("escape")
        await user.sees("Nothing is quantized yet", "16.00 bits")


async def test_keys_that_arrive_together_act_in_order(start, preset):
    async with start(preset) as user:
        await user.press("2 j enter")
        await user.sees("6 modules")
        select = ["up", "end", *["backspace"] * 3, *"attx", "backspace", *"ention"]
        for key in [*select, "down", "right", "enter"]:
            user.app.post_message(Key(key, None))
        await user.until(lambda: user.preset.groups[1].scheme != "W4A16")
        assert (user.preset.groups[1].select, user.preset.groups[1].target().bits) == (("attention",), 8)


async def test_settings_reach_the_preset_and_bad_ones_are_explained(start, preset):
    async with start(preset) as user:
        await user.press("s left space down right down down down down x enter")
        await user.sees("calibration.samples = 'x'")
        await user.press("backspace 8 enter")
        assert (user.preset.runtimes, user.preset.kv_cache) == (("vllm", "transformers"), "fp8")
        assert user.preset.calibration.samples == 8
        await user.sees("FP8 KV cache · calibrates on its own text")


@pytest.mark.parametrize(("before", "question"), [(True, "has comments"), (False, "changed outside")])
async def test_saving_asks_before_losing_anything(start, preset, before, question):
    commented = preset.read_text() + "# mine\n"
    if before:
        preset.write_text(commented)
    async with start(preset) as user:
        preset.write_text(commented)
        await user.press("2 d ctrl+s")
        await user.sees(question)
        await user.press("enter n e w enter")
        await user.sees("new.toml ")
        assert preset.read_text() == commented
        assert len(load_preset("new.toml").groups) == 1

        await user.press("S p enter")
        await user.sees("already exists")
        await user.press("right enter")
        await user.sees("p.toml ")
        assert len(load_preset(preset).groups) == 1


async def test_a_failed_save_keeps_the_edits(start, preset):
    async with start(preset) as user:
        await user.press("2 d S")
        await user.fill(preset / "below-a-file.toml")
        await user.press("enter escape")
        assert "cannot be written" in user.notices
        await user.sees("p.toml*")


async def test_quitting_with_edits_offers_to_save_them(start, preset):
    async with start(preset) as user:
        await user.press("2 d ctrl+q")
        await user.sees("not saved")
        await user.press("escape")
        assert user.app.return_code is None
        await user.press("ctrl+q enter")
        await user.until(lambda: user.app.return_code == 0)
    assert len(load_preset(preset).groups) == 1


async def test_the_copied_command_runs_the_saved_file(start, llama, tmp_path, cli):
    async with start("w8a8", wait="names no model") as user:
        await user.fill(llama)
        await user.press("enter")
        await user.sees("W8A8 channel")
        await user.press("y a space b enter")
        await user.until(lambda: user.app.clipboard)
        words = shlex.split(user.app.clipboard)
    assert words == ["mqtui", "run", str(tmp_path / "a b.toml")]
    assert cli("plan", *words[2:]).code == 0


async def test_an_outside_editor_keeps_comments_and_its_mistakes_are_survived(start, preset, monkeypatch):
    save_preset(load_preset(preset), preset)
    async with start(preset) as user:
        monkeypatch.setattr(user.app, "suspend", nullcontext)
        monkeypatch.setenv("VISUAL", """sh -c 'echo "group_size = 64 # mine" >> "$0"'""")
        await user.press("ctrl+e")
        await user.sees("W4A16 g64", "p.toml ")
        await user.press("ctrl+s")
        assert "# mine" in preset.read_text()
        await user.press("ctrl+e")
        await user.sees("not valid TOML")
        await user.press("escape")
        await user.sees("W4A16 g64")


async def test_presets_come_from_the_user_or_from_another_checkpoint(start, llama, tmp_path):
    presets_folder().mkdir(parents=True)
    write_preset(presets_folder() / "mine.toml", group("mlp", "MXFP8"), model="someone/else")
    async with start(llama) as user:
        await user.press("p")
        await user.sees("mine", "int4", "overall) · vllm")
        await user.press("enter")
        await user.sees("BF16 → MXFP8")
        assert user.preset.model == str(llama)

        await user.press("p e l s e enter")
        await user.sees("Copy a recipe")
        await user.fill(twins.qwen38_nvfp4(tmp_path / "qwen"))
        await user.press("enter")
        await user.sees("mlp in 0-55")


async def test_the_editor_opens_with_four_fields_and_leaves_the_rest_to_the_plan(start, llama):
    async with start(llama) as user:
        await user.press("a")
        captions = [str(row.children[0].content) for row in user.app.screen.query(".row") if row.display]
        assert captions == ["Select", "Format", "Activations", "Method", "More"]
        await user.press("enter")
        await user.sees("BF16 → W4A16 g32 mse", "4.51 bits")
        assert user.preset.groups[0].model_dump(exclude_defaults=True) == {
            "select": ("linear",),
            "format": "int4",
        }


async def test_presets_are_listed_by_goal_and_filtered_by_typing(start, llama):
    async with start(llama) as user:
        await user.press("p")
        assert user.text.index("Save memory") < user.text.index("int4") < user.text.index("GGUF, for a")
        await user.press("f p 8")
        await user.sees("Serve faster", "fp8-block")
        assert "Save memory" not in user.text
        await user.press("enter")
        await user.until(lambda: user.preset.label == "fp8")


async def test_one_of_a_fused_set_is_excluded_with_the_rest(start, preset):
    async with start(preset) as user:
        user.app.main.bench.modules.reveal("model.layers.0.self_attn.q_proj")
        await user.settle()
        await user.press("x")
        assert [name.rpartition(".")[2] for name in user.preset.exclude] == ["q_proj", "k_proj", "v_proj"]
        assert "go together" in user.notices and not user.app.main.draft.plan.problems
        await user.press("x")
        assert not user.preset.exclude
