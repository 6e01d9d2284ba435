import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import group, plan
from support.jobs import serving, supervisors, until, workers, workers_held

from mqtui.errors import InputError, JobError
from mqtui.jobs.devices import DevicesRequest
from mqtui.jobs.history import Job, load_jobs
from mqtui.jobs.process import run_worker
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.recipe import Recipe
from mqtui.jobs.smoke import SmokeRequest
from mqtui.jobs.store import Store


@pytest.fixture
def order(llama, tmp_path):
    return QuantizeRequest(
        recipe=Recipe.of(plan(llama, group("mlp", "W8A8"))), output=tmp_path / "out", smoke=False
    )


async def test_a_killed_worker_fails_its_job_and_the_queue_goes_on(order, tmp_path):
    gone = order.recipe.model_copy(update={"model": str(tmp_path / "gone")})
    async with serving() as queue:
        with workers_held(tmp_path / "hold"):
            killed, dropped = queue.submit(order), queue.submit(order)
            refused = queue.submit(order.model_copy(update={"recipe": gone}))
            (worker,) = await until(workers)
            queue.cancel(dropped)
            worker.send_signal(signal.SIGKILL)
        await until(lambda: not queue.active)
        assert [job.state for job in (killed, dropped, refused)] == ["failed", "cancelled", "failed"]
        assert "SIGKILL" in killed.cause
        assert "does not exist" in refused.cause

        queue.retry(killed)
        await until(lambda: not queue.active)
    assert killed.outcome.size_bytes == sum(
        path.stat().st_size for path in order.output.glob("*.safetensors")
    )
    assert [(job.id, job.state) for job in load_jobs()] == [(job.id, job.state) for job in queue.jobs]


async def test_a_crash_is_explained_without_its_secrets(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "import os\nprint('chatter')\n"
        "raise RuntimeError(f'no luck with {os.environ[\"HF_TOKEN\"]} at /file?Signature=abc')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    with pytest.raises(JobError) as failure:
        await run_worker(DevicesRequest())
    assert (
        str(failure.value).splitlines()[0].endswith("RuntimeError: no luck with [hidden] at /file?[hidden]")
    )
    assert "made-up-token" not in str(failure.value)


def test_a_worker_stops_when_its_supervisor_is_gone(order):
    command = [sys.executable, "-P", "-m", "mqtui.jobs.worker"]
    finished = subprocess.run(command, input=order.model_dump_json() + "\n", text=True, capture_output=True)
    assert (finished.returncode, finished.stdout) == (130, "")
    assert not order.output.exists()


def test_history_tells_a_dead_job_from_a_live_one_and_leaves_strange_rows_alone(order):
    store, (dead, alive) = Store(), (Job(request=order, state="running") for _ in range(2))
    store.begin(dead).close()
    done = json.loads(dead.model_dump_json()) | {"state": "done"}
    strange = {
        "a" * 32: json.dumps(done | {"id": "a" * 32, "request": {"kind": "of the future"}}),
        "b" * 32: json.dumps(done | {"id": "b" * 32, "submitted_at": 1e99}),
        "c" * 32: "{",
    }
    with store.transaction(write=True) as connection:
        connection.executemany("INSERT INTO jobs (id, record) VALUES (?, ?)", strange.items())
    with store.begin(alive):
        states = [(job.id, job.state) for job in load_jobs()]
    assert states == [(alive.id, "running"), (dead.id, "interrupted")]
    with store.transaction() as connection:
        assert strange.items() <= set(connection.execute("SELECT id, record FROM jobs"))


async def test_waiting_jobs_are_reordered_from_any_app_and_run_in_that_order(order, tmp_path):
    """A command that runs holds the queue back. These jobs fail their checks, so none loads torch."""
    requests = [SmokeRequest(model=str(tmp_path / name)) for name in "abc"]
    started = []
    async with serving() as one, serving() as other:
        with Store().begin(Job(request=order, state="running")):
            first, *_ = map(one.submit, requests)
            await until(lambda: len(other.active) == 4)
            other.move(other.active[3], -1)
            one.move(first, 1)
            one.move(one.active[1], -1)
            await until(lambda: [job.request.title[-1] for job in other.active[1:]] == ["c", "a", "b"])
            assert not workers()

        def note_the_running():
            running = [record.request["model"][-1] for record in Store().queue() if record.state == "running"]
            assert len(running) <= 1
            started.extend(running)
            return not one.active

        await until(note_the_running)
    assert list(dict.fromkeys(started)) == ["c", "a", "b"]


async def test_any_kind_waits_its_turn_and_its_caller_gets_events_and_problems(order, tmp_path):
    events = []
    async with serving() as queue:
        first = queue.submit(order.model_copy(update={"output": Path(order.recipe.model)}))
        with pytest.raises(InputError) as refusal:
            await queue.run(
                SmokeRequest(model=order.recipe.model, text=tmp_path / "\udce9.txt"), events.append
            )
    assert first.problems[0].code == "output-is-source"
    assert events[0].message == "Waiting for 1 earlier job"
    (problem,) = refusal.value.problems
    assert (problem.code, problem.options) == ("text-missing", ("text",)) and problem.remedy
    assert [(job.request.kind, job.problems) for job in load_jobs()] == [
        ("smoke", (problem,)),
        ("quantize", first.problems),
    ]


async def test_a_caller_that_leaves_cancels_its_job_and_one_that_stays_hears_of_a_cancel(llama):
    async with serving() as queue:
        leaving, staying = (asyncio.create_task(queue.run(SmokeRequest(model=str(llama)))) for _ in range(2))
        await until(workers)
        queue.cancel(queue.jobs[1])
        with pytest.raises(JobError, match="cancelled"):
            await staying
        leaving.cancel()
        await until(lambda: not queue.active)
        assert [(job.state, job.can_resume) for job in queue.jobs] == [("cancelled", False)] * 2
        await until(lambda: not supervisors())


async def test_a_home_that_cannot_be_written_costs_only_the_history(order, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / "file"))
    async with serving() as queue:
        assert (await queue.run(order)).status == "done"
    assert order.run().status == "already done"
    assert load_jobs() == []
