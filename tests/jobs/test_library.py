"""The library and the disk: `mqtui list`, `mqtui clean`, renaming and deleting."""

import io
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from support.commands import digests, group, plan, quantize

from mqtui.atomic import write_cache
from mqtui.errors import InputError, JobError
from mqtui.events import Progress, Stage
from mqtui.jobs.compare import CompareRequest
from mqtui.jobs.history import Job, load_jobs
from mqtui.jobs.library import ORDERS, LibraryEntry, adopt, load_entries, read_entry
from mqtui.jobs.outcome import Outcome
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.queue import JobQueue
from mqtui.jobs.record import JobRecord
from mqtui.jobs.recorder import recording
from mqtui.jobs.results import delete_result, plan_removal, rename_result
from mqtui.jobs.smoke import SmokeRequest
from mqtui.jobs.store import Store
from mqtui.locations import cache_folder
from mqtui.plan.destination import lock_path, work_path

RELEASED = Path(__file__).parents[1] / "released/355ef14"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def result(llama, tmp_path):
    return read_entry(quantize(llama, tmp_path / "out", group("mlp", "W8A8")))


def stop_midway(llama, output):
    def interrupt(event):
        if isinstance(event, Progress):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        QuantizeRequest.of(plan(llama, group("mlp", "W8A8")), output, smoke=False).run(interrupt)
    return work_path(output)


def test_list_shows_what_a_command_and_the_api_made_and_what_is_gone(cli, llama, result, tmp_path):
    made = cli("run", "w4a16", "--model", llama, "--output", "[red]\nsmall", "--no-smoke", "--json").json
    shutil.rmtree(result.path)
    listed = cli("list", "--json").json
    assert [(row["path"], row["model"], row["exists"]) for row in listed["results"]] == [
        (made["output"]["path"], str(llama), True),
        (str(result.path), str(llama), False),
    ]
    assert listed["results"][0]["size_bytes"] == made["output"]["size_bytes"]
    assert [job["state"] for job in listed["jobs"]] == ["done", "done"]
    assert "./[red]\\nsmall" in cli("list").out and "1 gone" in cli("list").out
    assert [row["preset"] for row in cli("list", "W4A16", "--json").json["results"]] == ["w4a16"]
    assert cli("list", "--sort", "size", "--json").json["results"][0]["path"] == str(result.path)
    assert "Verifying" in cli("list", "--log", listed["jobs"][0]["id"][:8]).out
    assert cli("list", "--log", "", "--json").json["problems"][0]["code"] == "job-not-found"


def test_running_again_keeps_one_entry_with_its_date_and_forgetting_the_job_keeps_it_too(llama, result):
    quantize(llama, result.path, group("mlp", "W8A8"))
    queue = JobQueue()
    for job in list(queue.jobs):
        queue.forget(job)
    assert not load_jobs()
    assert [entry.model_dump() for entry in load_entries()] == [result.model_dump()]


def test_a_moved_or_released_output_is_added_and_any_other_folder_refused(cli, llama, result, tmp_path):
    result.path.rename("llama-moved")
    (row, _) = cli("list", "--add", "llama-moved", RELEASED / "output", "--sort", "name", "--json").json[
        "results"
    ][::2]
    assert (row["model"], row["preset"], row["size_bytes"]) == (
        str(llama),
        "moved",
        result.outcome.size_bytes,
    )
    assert read_entry(tmp_path / "llama-moved").recipe.plan.size_bytes == result.outcome.size_bytes
    assert cli("list", "--add", llama, "--json").json["problems"][0]["code"] == "not-an-output"


def test_damaged_entries_are_passed_over(cli, result):
    with Store().transaction(write=True) as connection:
        connection.executemany("INSERT INTO library VALUES (?, ?)", enumerate(["", "{", "[]", '{"path": 2}']))
    assert len(cli("list", "--json").json["results"]) == 1


def test_figures_from_different_texts_are_not_ranked_together(result):
    figures = [("a", 0.3), ("b", 0.2), ("a", 0.1), ("a", None)]
    outcomes = [Outcome(size_bytes=1, kl=kl, text_id=text) for text, kl in figures]
    entries = [LibraryEntry(path=result.path, recipe=result.recipe, outcome=outcome) for outcome in outcomes]
    assert [entry.outcome.kl for entry in sorted(entries, key=ORDERS["quality"])] == [0.1, 0.3, 0.2, None]


def test_deleting_takes_only_what_mqtui_wrote(result, tmp_path):
    (result.path / "evals").mkdir()
    (tmp_path / "precious").mkdir()
    for file in ("out/evals/a.txt", "out/evals/b.txt", "out/notes.md", "out/tokenizer.json", "precious/c"):
        Path(file).write_text("mine")
    (result.path / "link").symlink_to(tmp_path / "precious")
    assert plan_removal(result).kept == ["evals/a.txt", "link", "notes.md", "tokenizer.json"]
    assert delete_result(result).size_bytes > result.outcome.size_bytes
    assert set(digests(tmp_path)) == {
        *("out/evals/a.txt", "out/evals/b.txt", "out/notes.md", "out/tokenizer.json", "precious/c")
    }
    assert (result.path / "link").is_symlink() and not load_entries()


def test_deleting_leaves_nothing_of_an_untouched_result_and_all_of_a_stranger_in_its_place(
    llama, result, tmp_path
):
    delete_result(result)
    assert not list(tmp_path.iterdir())
    shutil.copytree(llama, result.path)
    delete_result(result)
    assert digests(result.path) == digests(llama)


def test_a_released_output_is_deleted_but_for_what_cannot_be_told_from_the_users(tmp_path):
    old = shutil.copytree(RELEASED / "output", tmp_path / "old", copy_function=shutil.copyfile)
    delete_result(adopt(old))
    assert set(digests(old)) == {"generation_config.json"}  # its source is not here to compare with


def test_what_a_job_uses_is_neither_deleted_nor_renamed(result):
    before = digests(result.path)
    waiting = Job(request=SmokeRequest(model="out"), folder=Path.cwd())
    for holder, code in ((FileLock(lock_path(result.path)), "output-taken"), (None, "result-in-use")):
        with holder or Store().begin(waiting):
            for change in (delete_result, lambda entry: rename_result(entry, "new")):
                with pytest.raises(InputError) as refusal:
                    change(result)
                assert refusal.value.code == code
    assert digests(result.path) == before


def test_renaming_replaces_nothing(result, tmp_path):
    before = digests(result.path)
    (tmp_path / "taken").mkdir()
    for name in ("taken", "no/such/place", "out/inside", "x" * 300, "a\0b", "\udce9", ".."):
        with pytest.raises(InputError):
            rename_result(result, name)
    rename_result(result, "taken/new")
    assert [entry.path for entry in load_entries()] == [tmp_path / "taken/new"]
    assert digests(tmp_path / "taken/new") == before and [path.name for path in tmp_path.iterdir()] == [
        "taken"
    ]


@pytest.mark.parametrize("role", ["candidate", "original"])
def test_a_result_that_is_being_compared_is_neither_deleted_nor_replaced(role, llama, result, tmp_path):
    later = quantize(result.path, tmp_path / "later", group("attention", "W8A8"))
    request = CompareRequest(candidates=[str(result.path if role == "candidate" else later)])
    with recording(JobRecord(request=request.model_dump()), lambda event: None):
        with pytest.raises(InputError, match="in use by the job Comparison"):
            delete_result(result)
        with pytest.raises(InputError, match="in use"):
            QuantizeRequest.of(plan(llama, group("mlp", "W8A16")), result.path, force=True).run()


def test_clean_frees_unfinished_work_and_caches_and_nothing_else(
    cli, llama, result, tmp_path, tmp_path_factory
):
    work = stop_midway(llama, tmp_path_factory.mktemp("elsewhere") / "stopped")
    mine = {"mine/file", "fit/a.json", f"fit/{'b' * 64}", "fit/deep/notes.txt"}
    for file in ("thesis.mqtui-partial/draft", *(cache_folder() / name for name in mine)):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text("1234")
    write_cache(cache_folder() / "fit" / ("a" * 64), b"1234")
    Path("link.mqtui-partial").symlink_to(work)
    before = digests(result.path)

    shown = cli("clean", "--dry-run", "--json").json
    assert [leftover["path"] for leftover in shown["leftovers"]] == [str(work), str(cache_folder() / "fit")]
    assert work.exists() and shown["freed_bytes"] == 0 and shown["freeable_bytes"] > 4
    assert "--yes" in cli("clean").err and work.exists()
    assert cli("clean", "--only", "cache", "--yes", "--json").json["freed_bytes"] == 20 and work.exists()
    assert "Freed" in cli("clean", "--yes").out and not list(work.parent.iterdir())
    assert digests(result.path) == before and set(digests(cache_folder())) == mine
    assert Path("thesis.mqtui-partial/draft").exists() and "nothing to free" in cli("clean").out


@pytest.mark.parametrize(("typed", "stays"), [("\n", True), ("", True), ("y\n", False)])
def test_clean_asks_at_a_terminal(cli, llama, tmp_path, monkeypatch, typed, stays):
    work, keyboard = stop_midway(llama, tmp_path / "stopped"), io.StringIO(typed)
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    assert "start afresh" in cli("clean").err and work.exists() == stays


def test_clean_spares_work_in_use_and_restores_an_output_that_was_being_replaced(cli, llama, result):
    before, work = digests(result.path), stop_midway(llama, result.path.with_name("new"))
    with FileLock(lock_path(work.with_suffix(""))):
        assert "in use" in cli("clean", "--yes").out and work.exists()
    result.path.rename(work / "replaced")
    assert cli("clean", "--yes").code == 0
    assert digests(work.with_suffix("")) == before and not work.exists()


def test_an_app_follows_and_cancels_a_run_of_the_api_which_then_resumes(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mqtui.jobs.recorder.POLL_INTERVAL_S", 0)
    queue, seen = JobQueue(), []
    request = QuantizeRequest.of(plan(llama, group("mlp", "W8A8")), tmp_path / "out", smoke=False)

    def cancel(event):
        if isinstance(event, Progress):
            queue.refresh()
            seen.append(queue.jobs[0].brief)
            queue.cancel(queue.jobs[0])

    with pytest.raises(JobError, match="cancelled"):
        request.run(cancel)
    queue.refresh()
    assert seen == ["0% · Quantizing"] and queue.jobs[0].state == "cancelled"
    assert any(isinstance(event, Stage) and "Quantizing" in event.message for event in queue.jobs[0].log)
    request.run()
    assert any("Resuming" in event.message for event in load_jobs()[0].log)


def test_another_machines_job_is_shown_but_takes_no_turn_here():
    store, elsewhere = Store(), Job(request=SmokeRequest(model="org/name"), state="running", host="elsewhere")
    with store.begin(elsewhere):
        assert [job.state for job in load_jobs()] == ["running"] and not store.queue()
