"""From an empty screen to a smoke-tested checkpoint, by keys at 80×24, with real workers."""

import pytest
from support.commands import digests, group, write_preset
from support.jobs import workers, workers_held


@pytest.mark.slow
async def test_open_compose_save_run_smoke_and_cancel(start, llama, tmp_path, cli):
    async with start() as user:
        await user.fill(llama)
        await user.press("enter")
        await user.sees("layers ×2", "Nothing is quantized yet")
        assert "error" not in user.text

        await user.press("j j j a")
        await user.sees("New group 1", "6 modules")
        await user.press("down down right right enter j j j j a right down right enter")
        await user.sees("→ W4A16 g32 mse", "→ W8A8 channel mse", "unsaved*", "vllm ✓")
        assert [each.select for each in user.preset.groups] == [("mlp",), ("attention",)]

        await user.press("ctrl+s m i x enter")
        await user.sees("mix.toml ")
        await user.press("ctrl+r")
        await user.sees_whole("Time", "Memory", "Free disk", "./llama-mix", "processor")
        await user.press("enter")
        await user.sees_whole("Done in", "Quality: ", "vllm serve", "capital of France")

        await user.press("3 m")
        await user.sees("error ", "■■■■■")
        await user.press("t H i enter")
        await user.sees_whole("Chat with llama-mix", "› Hi")
        await user.until(lambda: user.app.screen.query_one(".answers Static").content.plain != "…")

        while user.app.screen is not user.app.main:  # the first may only stop the answer
            await user.press("escape")
        await user.press("2 enter down down right enter s")
        await user.press("down down down down down")
        await user.fill(100_000)
        await user.press("enter")
        assert (user.preset.groups[0].method, user.preset.calibration.samples) == ("imatrix", 100_000)
        await user.press("ctrl+r enter")
        await user.sees("Sampling text")
        await user.press("c")
        await user.sees("cancelled", "resumes it")
        assert not workers()
        assert not (tmp_path / "llama-mix-2").exists()

        await user.press("2 C")
        await user.sees("mlp: W4A16 g32 mse; attention: W8A8 channel mse", "1 marked")
        await user.press("enter")
        await user.sees("not saved")
        await user.press("right enter")
        await user.sees("Modules")
        await user.sees("./llama-mix", "W4A16 g32")
        assert user.app.main.draft.checkpoint.name == str(tmp_path / "llama-mix")

    assert cli("run", "mix.toml", "--output", "headless", "--no-smoke").code == 0
    headless, from_app = digests(tmp_path / "headless"), digests(tmp_path / "llama-mix")
    differing = {file for file, _ in headless.items() ^ from_app.items()}
    assert differing == {"mqtui-manifest.json", "README.md"}  # which record the smoke test


@pytest.mark.slow
async def test_the_next_start_offers_a_job_whose_processes_died(start, llama, tmp_path, no_device_search):
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama))
    async with start(preset) as user:
        with workers_held(tmp_path / "hold"):
            await user.press("ctrl+r down down left enter")
            await user.until(workers)
            (worker,) = workers()
            worker.parent().kill()
            worker.kill()

    async with start() as user:
        await user.sees("llama-p", "enter resumes it")
        await user.press("down enter")
        await user.sees("Done in")
    assert (tmp_path / "llama-p" / "config.json").exists()


async def test_a_folder_in_use_is_not_replaced_unasked(start, llama, tmp_path, no_device_search):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine.txt").touch()
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama), output="out")
    async with start(preset) as user:
        await user.press("ctrl+r enter")
        await user.sees("mine.txt")
        assert not user.app.queue.jobs


@pytest.mark.slow
async def test_fit_measures_then_follows_the_budget(start, llama, tmp_path):
    sizes = {"samples": 2, "sequence_length": 16}
    preset = write_preset(tmp_path / "p.toml", group("linear", "W8A16"), model=str(llama), calibration=sizes)
    async with start(preset) as user:
        await user.press("f enter")
        await user.sees_whole("Size against predicted KL", "◆ your preset", "sens.")
        screen = user.app.screen
        first = screen.fitted.size_bytes
        await user.press("H H")
        await user.until(lambda: screen.fitted.size_bytes < first)

        await user.press("b 1 enter")
        await user.until(lambda: "smallest possible size" in user.notices)
        await user.press("b 3 0 0 k b enter enter")
        await user.sees("llama · p-fit", "sens")
        assert 270_000 < user.app.main.draft.plan.size_bytes <= 300_000
        await user.press("3 m")
        await user.sees("sensitivity ")
        await user.press("u")
        await user.sees("p.toml ", "W8A16 g128")
