import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from support import twins
from support.commands import group, write_preset

from mqtui.tui.state.places import AppSettings

HOSTILE = "[red]x\x1b[2J(+"


async def test_experts_fold_unfold_and_filter(start, deepseek):
    async with start(deepseek, size=(160, 48)) as user:
        await user.sees("layers ×11", "experts ×256", "MXFP4 W4A16")
        tree = user.app.main.bench.modules
        assert tree.last_line < 40

        tree.reveal("layers.10.ffn.experts.200.w2")
        await user.sees("layers.10.ffn.experts.200.w2", "4096×2048")
        assert [node.data.title for node in tree.cursor_node.parent.parent.children][8:12] == [
            "8",
            "9",
            "10",
            "11",
        ]

        await user.press("slash w o _ a space f p 8")
        await user.until(lambda: "experts" not in user.text.partition("³Layers")[0])
        assert {module_set[0].name.rpartition(".")[2] for module_set in tree.root.data.module_sets} == {
            "wo_a"
        }
        await user.press("z z")
        await user.sees("nothing matches")
        await user.press("escape")
        await user.sees("experts ×256")


async def test_a_checkpoint_of_100_000_tensors_opens_folded(start, tmp_path):
    names = (
        f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
        for layer in range(50)
        for expert in range(2000)
    )
    twins.write_twin(tmp_path / "big", {}, {"model.safetensors": dict.fromkeys(names, ("BF16", [8, 32]))})
    async with start(tmp_path / "big") as user:
        await user.sees("model.layers ×50", "mlp.experts ×2,000")
        await user.press("a")
        await user.sees("100,000 modules")


async def test_details_say_why_and_a_problem_leads_to_its_module(start, llama, tmp_path):
    groups = group("linear", "W8A8"), group("model.layers.1.self_attn.q_proj", "W4A16")
    async with start(write_preset(tmp_path / "p.toml", *groups, model=str(llama))) as user:
        await user.press("ctrl+r")
        await user.sees("vllm refuses")
        await user.press("enter")
        await user.until(
            lambda: user.app.main.bench.modules.branch.pattern.startswith("model.layers.1.self_attn.")
        )
        await user.press("j j 4 z")
        await user.sees("group 2 selects it and overrides group 1", "q_proj, k_proj, v_proj", "weight_packed")


async def test_details_list_the_tensors_of_each_scheme_in_a_folded_row(start, llama, tmp_path):
    groups = group("mlp", "FP8_DYNAMIC"), group("mlp", "NVFP4A16", layers="1")
    async with start(write_preset(tmp_path / "p.toml", *groups, model=str(llama))) as user:
        await user.press("g j j j j")
        await user.until(lambda: user.app.main.bench.modules.branch.pattern.endswith("down_proj"))
        await user.press("4 z")
        await user.sees("as FP8", "as NVFP4", "weight_packed")


async def test_the_layer_map_shows_schemes_as_text_and_adds_a_group(start, llama, tmp_path):
    groups = group("mlp", "FP8_DYNAMIC"), group("mlp", "NVFP4A16", layers="1")
    async with start(write_preset(tmp_path / "p.toml", *groups, model=str(llama))) as user:
        await user.press("3")
        row = next(line for line in user.text.splitlines() if line.startswith("│ up_proj"))
        assert row.split()[2:4] == ["fp8", "nvfp4"]
        await user.press("l j j j j a enter")
        assert user.preset.groups[2].select == ("model.layers.1.self_attn.o_proj",)


async def test_the_problems_end_with_the_chosen_runtimes_verdicts_and_their_basis(start, llama, tmp_path):
    keys = {"model": str(llama), "runtimes": ["vllm", "sglang"]}
    preset = write_preset(tmp_path / "p.toml", group("linear", "FP8_DYNAMIC"), **keys)
    async with start(preset) as user:
        await user.press("5 z G enter")
        await user.sees("✓ vllm", "Minimum GPU", "Full speed from", "~ sglang", "loads (from source)")
        assert "tensorrt" not in user.text
        assert user.app.focused.id == "problems"


async def test_the_mouse_switches_tabs_and_chooses_a_format(start, llama):
    async with start(llama) as user:

        async def click(word):
            y, line = next((y, line) for y, line in enumerate(user.text.splitlines()) if word in line)
            await user.pilot.click(offset=(line.index(word), y))

        await click("Preset ")
        await user.sees("version = ")
        await user.press("a")
        await click("nvfp4")
        await click("enter add")
        await user.until(lambda: user.preset.groups)
        assert user.preset.groups[0].scheme == "NVFP4A16"


@pytest.mark.parametrize("size", [(80, 24), (125, 24), (30, 8)])
async def test_names_stay_text_on_every_screen(start, tmp_path, size, no_device_search):
    tensors = {f"model.layers.{at}.{HOSTILE}.mlp.up_proj.weight": ("BF16", [8, 32]) for at in range(2)}
    source = twins.write_twin(tmp_path / "[b]m[", {"model_type": "llama"}, {"model.safetensors": tensors})
    preset = write_preset(tmp_path / "[i]p.toml", group("mlp", "W8A8", name=HOSTILE), model=str(source))
    async with start(preset, size, wait="bits" if size[0] > 30 else "Groups") as user:
        seen = ""
        for keys in ("2", "3", "4", "6", "1 j e", "enter j x 5", "u ctrl+r", "escape ctrl+o"):
            await user.press(keys)
            seen += user.text
        assert "\x1b" not in seen
        assert size[0] < 80 or all(text in seen for text in ("[red]x\\x1b[2J(+", "[b]m[", "[i]p.toml"))
        assert not user.app.main.draft.is_dirty


async def test_folders_complete_and_mistakes_are_explained(start, llama):
    async with start() as user:
        await user.fill("./nowhere/")
        await user.press("enter")
        await user.sees("✗ ", "nowhere")
        await user.fill(f"{llama.parent}/ll")
        await user.sees("checkpoint")
        await user.press("tab enter")
        await user.sees("Modules")
    assert AppSettings.load().recent == [str(llama)]


async def test_hub_search_lists_results_or_says_that_it_is_unavailable(start, monkeypatch):
    async with start() as user:
        await user.fill("qwen")
        await user.sees("Hub search is unavailable")

        facts = {"id": "org/big", "downloads": 12_300, "gated": "manual", "tags": ["awq"]}
        found = huggingface_hub.ModelInfo(**facts, safetensors={"total": 8_030_000_000, "parameters": {}})
        converted = huggingface_hub.ModelInfo(id="org/big-laptop", gguf={"total": 7_250_000_000})
        listed = {("big", "safetensors"): [found], ("big", "gguf"): [converted, found]}
        client = SimpleNamespace(list_models=lambda search, filter, **_: listed.get((search, filter), []))
        monkeypatch.setattr(huggingface_hub, "HfApi", lambda: client)
        await user.fill("big")
        await user.sees("org/big", "gated awq", "8.03B", "12.3k↓", "org/big-laptop", "GGUF", "7.25B")


async def test_help_the_palette_and_a_remembered_theme(start, llama):
    async with start(llama) as user:
        await user.press("question_mark")
        await user.sees("stored → planned scheme", "Add a group for the highlighted modules")
        await user.press("escape")
        commands = {command.title for command in user.app.get_system_commands(user.app.screen)}
        assert {"Run", "Copy command", "Jobs"} <= commands
        assert "Undo" not in commands
        await user.press("ctrl+p d a r k")
        await user.sees("Switch between light and dark")
        await user.press("enter")
        await user.until(lambda: not user.app.current_theme.dark)
        await user.pilot.pause()
    async with start() as user:
        assert not user.app.current_theme.dark


def test_no_screen_imports_torch():
    script = (
        "import importlib, json, pkgutil, sys, mqtui.tui\n"
        "for module in pkgutil.walk_packages(mqtui.tui.__path__, 'mqtui.tui.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    assert "mqtui.tui.screens.fit" in loaded
    assert "torch" not in loaded
