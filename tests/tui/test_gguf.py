"""The round for a laptop, by keys at 80×24."""

import pytest
from support import gguf_files, llama_cpp
from support.commands import group, quantize


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return llama_cpp.save("llama", tmp_path_factory.mktemp("models") / "wide")


async def test_naming_ram_leads_to_gguf_and_is_remembered(start, wide, no_device_search):
    async with start(wide) as user:
        await user.sees_whole("a laptop (GGUF)")
        await user.press("a enter w")
        await user.fill("8GB RAM")
        await user.sees_whole("gguf-q2", "u brings them back")
        await user.press("enter")
        assert (user.preset.container, user.preset.groups) == ("gguf", ())
        await user.press("u")
        assert user.preset.groups[0].format == "int4"
    async with start(wide) as user:
        await user.sees_whole("8 GB RAM", "as GGUF")
        await user.press("r")
        await user.sees_whole("gguf-q8", "fits 8 GB RAM")


async def test_presets_groups_and_settings_follow_the_container(start, wide):
    async with start(wide) as user:
        await user.press("w up right enter p")
        await user.sees_whole("The recommended GGUF", "llama.cpp ✓")
        await user.press("enter j j j a")
        await user.sees_whole("New group 5", "IQ4_XS", "the usual choice")
        assert "Activations" not in user.text and "int4" not in user.text
        await user.press("left enter s")
        await user.sees_whole("llama.cpp")
        assert "vllm" not in user.text and "KV cache" not in user.text
        await user.press("enter f")
        await user.sees_whole("Q4_K Q6_K")
        assert user.preset.groups[4].target().label == "Q5_0" and user.preset.runtimes == ("llama.cpp",)
        user.app.main.draft.plan.require_sound()


async def test_a_folder_of_gguf_files_offers_each(start, wide, tmp_path):
    (tmp_path / "published").mkdir()
    for dtype in ("Q8_0", "Q4_0"):
        gguf_files.write(wide, tmp_path / f"published/m-{dtype}.gguf", dtype)
    async with start(str(tmp_path / "published"), wait="Choose one") as user:
        await user.sees("GGUF files", "m-Q4_0.gguf", "m-Q8_0.gguf")
        await user.press("down enter")
        await user.sees("modules in Q8_0")


async def test_a_gguf_file_opens_to_be_looked_at(start, wide, tmp_path):
    quantize(wide, tmp_path / "out", group("linear", "Q8_0"), container="gguf")
    async with start() as user:
        await user.fill("./out/w")
        await user.sees("wide-Q8_0.gguf")
        await user.press("down enter")
        await user.sees_whole("14 modules in Q8_0", "chat with it")
        assert "error" not in user.text and "requantize" not in user.text and "→ BF16" not in user.text
        await user.press("w")
        await user.fill("8GB RAM")
        await user.sees_whole("(as it is)", "weights 0.9 MiB")
        await user.press("enter r")
        await user.until(lambda: "safetensors model" in user.notices)
