import shutil

import pytest
from support.commands import group, plan, quantize

from mqtui.atomic import write_cache
from mqtui.jobs.history import Job, load_jobs
from mqtui.jobs.library import load_entries, save_entries
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.store import Store
from mqtui.locations import cache_folder


@pytest.fixture
def made(llama, tmp_path):
    """The newer is the smaller."""
    quantize(llama, tmp_path / "wide", group("mlp", "W8A8"))
    quantize(llama, tmp_path / "[b]narrow", group("mlp", "W4A16"))


def names(user):
    return [entry.path.name for entry in user.app.screen.results.listed]


async def test_results_sort_filter_rename_and_open(start, made, tmp_path):
    async with start() as user:
        await user.press("ctrl+l")
        await user.sees("[b]narrow", "2 results", "mlp: W4A16 g128")
        assert names(user) == ["[b]narrow", "wide"]
        await user.press("s s s s")
        await user.sees("Size▾")
        assert names(user) == ["wide", "[b]narrow"]
        await user.press("slash w i d e enter n")
        await user.fill("[b]narrow")
        await user.press("enter")
        await user.sees("already exists")
        await user.fill("wider")
        await user.press("enter")
        await user.sees("./wider", "1 result ")
        await user.press("enter")
        await user.sees("Modules", "W8A8")
        assert user.app.main.draft.checkpoint.name == str(tmp_path / "wider")
        assert len(user.app.screen_stack) == 2


async def test_deleting_asks_first_and_names_what_stays(start, made, tmp_path):
    (tmp_path / "wide/notes.md").write_text("mine")
    async with start() as user:
        await user.press("ctrl+l space space d")
        await user.sees("deletes 2 checkpoints", "stays: notes.md")
        await user.press("enter")
        assert all(entry.exists for entry in load_entries())
        await user.press("d")
        await user.sees("Delete?")
        await user.press("right enter")
        await user.sees("Nothing has been made yet")
    assert [path.name for path in tmp_path.rglob("*")] == ["wide", "notes.md"]


async def test_a_result_that_is_gone_runs_again_in_its_place(start, made, tmp_path, no_device_search):
    shutil.rmtree(tmp_path / "wide")
    async with start() as user:
        await user.press("ctrl+l j")
        await user.sees("1 gone")
        await user.press("r")
        await user.sees("Free disk", "mlp: W8A8", "./wide")


async def test_the_disk_is_freed_after_a_question(start):
    write_cache(cache_folder() / "fit" / ("a" * 64), b"1234")
    async with start() as user:
        await user.press("ctrl+l X")
        await user.sees("20 bytes  measurements for fit")
        await user.press("right enter")
        await user.until(lambda: "Freed 20 bytes" in user.notices)
    assert not any((cache_folder() / "fit").iterdir())


async def test_waiting_jobs_are_reordered_cancelled_and_read(start, llama, tmp_path):
    store = Store()
    jobs = [
        Job(request=QuantizeRequest.of(plan(llama, group("mlp", "W8A8")), name)) for name in ("one", "two")
    ]
    with store.begin(jobs[0]), store.begin(jobs[1]):
        async with start() as user:
            await user.press("ctrl+l 2 J")
            assert [job.request.title for job in load_jobs()] == ["two", "one"]
            await user.press("c")
            await user.sees("cancelled", "resumes it")
            await user.press("l")
            await user.sees("copy", "Started by a command")
            assert [job.state for job in load_jobs()] == ["queued", "cancelled"]


async def test_a_thousand_results_are_all_listed(start, made, tmp_path):
    entry = load_entries()[0]
    updates = ({"path": tmp_path / f"old-{number}", "created_at": number} for number in range(998))
    save_entries(*(entry.model_copy(update=update) for update in updates))
    async with start() as user:
        await user.press("ctrl+l G")
        await user.sees("998 gone", "./old-0")


@pytest.mark.slow
async def test_a_result_is_published_as_a_job(start, made):
    async with start() as user:
        await user.press("ctrl+l j P")
        await user.sees("Publish to the Hub", "./wide", "no token", "tokenizer.json")
        await user.press("down down down right enter")
        await user.sees("Dry run of publishing wide", "Done: dry run")
        await user.press("o")
        await user.sees("Model card", "compressed-tensors")


async def test_the_command_to_serve_a_result_is_copied_for_its_gpu(start, llama, tmp_path):
    quantize(llama, tmp_path / "my model", group("mlp", "W8A8"), serve={"gpu": "4090", "context": 64})
    async with start() as user:
        await user.press("ctrl+l y")
        await user.until(lambda: user.app.clipboard)
        assert user.app.clipboard == f"vllm serve '{tmp_path}/my model' --max-model-len 64"


async def test_compare_starts_from_the_models_results_and_keeps_to_one_model(start, made, llama, tmp_path):
    quantize(shutil.copytree(llama, tmp_path / "cousin"), tmp_path / "unrelated", group("mlp", "W8A8"))
    async with start(llama) as user:
        await user.press("C")
        await user.sees("3 results", "2 marked")
        await user.press("C")
        await user.sees("Candidates    [b]narrow, wide")
        await user.press("escape a C")
        assert "different models" in user.notices
