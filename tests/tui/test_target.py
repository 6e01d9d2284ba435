from support import twins
from support.commands import group, write_preset
from support.serving_cases import card_with_room

import mqtui
from mqtui.preset.files import build_preset, load_preset
from mqtui.preset.model import Serve
from mqtui.tui.state.target import last_target, remember_target


async def choose(user, *fields):
    await user.press("w")
    for text in fields:
        await user.fill(text)
        await user.press("down")


async def test_the_bar_follows_each_edit_and_the_target_is_remembered(start, llama, tmp_path):
    qwen = twins.served_qwen(tmp_path / "qwen")
    preset = write_preset(tmp_path / "p.toml", group("embedding", "W8A16"), model=str(qwen), runtimes=[])
    async with start(preset) as user:
        await choose(user, "3060", "2", "32k")
        await user.sees("2×RTX 3060 32k", "short", "Quantize it", "Longest context", "(as it is)")
        await user.press("enter")
        await user.sees("2×RTX 3060 32k", "weights 9.9 GiB", "cache 750.0 MiB")
        await user.press("2 d")
        await user.sees("weights 10.5 GiB")
        await user.press("u")
        await user.sees("weights 9.9 GiB")
    async with start(llama) as user:
        await user.sees("2×RTX 3060", "free")
        assert user.preset.serve.context == user.app.main.draft.checkpoint.config["max_position_embeddings"]
        assert not user.app.main.draft.is_dirty
        await choose(user, "")
        await user.press("enter")
        await user.until(lambda: "3060" not in user.text)
    async with start(llama) as user:
        assert user.preset.serve is None


async def test_a_bad_target_is_explained_and_not_taken(start, llama):
    async with start(llama) as user:
        await choose(user, "[b]4091")
        await user.sees("'[b]4091' is not a GPU", "RTX 4090")
        await user.press("enter up")
        await user.fill("4090")
        await user.press("down")
        await user.fill("3")
        await user.sees("tensor parallel size 3")
        await user.press("enter escape")
        assert user.preset.serve is None


async def test_fit_starts_at_what_the_card_holds(start, llama, tmp_path):
    serve = {"gpu": card_with_room(llama, "", 400_000), "context": 64}
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama), serve=serve)
    fitted = mqtui.fit(llama, base=build_preset({"serve": serve}), weights_only=True)  # fills the cache
    async with start(preset) as user:
        await user.press("f right enter")
        await user.sees("this fit", " free")
        await user.press("enter")
        await user.until(lambda: user.preset.groups[0].scheme != "W8A8")
        assert 0 <= user.app.main.draft.plan.serving.free_bytes < 20_000
        assert user.preset.groups == fitted.preset.groups


async def test_a_remembered_target_is_shown_but_not_saved(start, tmp_path):
    """Nine heads cannot be split over two GPUs."""
    remember_target(chosen := Serve(gpu="3090", gpus=2, context=32768))
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576, "head_dim": 64}
    config = twins.LLAMA_70B | shape | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    async with start(twins.write_decoder(tmp_path / "model", config)) as user:
        await user.sees("RTX 3090 8k")
        assert "shown on 1" in user.notices and "8,192 tokens" in user.notices
        await user.press("a enter ctrl+s m enter")
        await user.sees("m.toml ", "RTX 3090 8k")
        assert load_preset("m.toml").serve is None and last_target() == chosen
        await user.press("w enter ctrl+s")
        assert load_preset("m.toml").serve == Serve(gpu="3090", context=8192)
