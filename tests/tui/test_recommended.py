"""The key that the empty screen recommends does what `mqtui run MODEL` does."""

import pytest
from support.commands import group, quantize
from support.serving_cases import card_with_room

from mqtui.preset.model import Serve
from mqtui.tui.state.target import remember_target


@pytest.fixture
def submitted(monkeypatch, no_device_search):
    """The requests that the app would queue."""
    requests = []
    monkeypatch.setattr("mqtui.jobs.queue.JobQueue.submit", lambda self, request: requests.append(request))
    return requests


@pytest.mark.auto
async def test_it_queues_the_job_that_the_command_plans(start, llama, cli, submitted):
    async with start(llama) as user:
        await user.sees_whole("r  quantize to 4 bits (recommended)")
        await user.press("r")
        await user.sees_whole("recommended preset", "W4A16 g32 guided", "Time", "Memory", "mse, ")
        await user.press("enter")
        await user.until(lambda: submitted)
        assert user.preset.label == "int4" and not user.app.main.draft.has_work_to_lose
        await user.press("r down")
        await user.sees("mse, ")
        await user.press("right enter")
        await user.until(lambda: submitted[1:])
    planned = cli("plan", llama, "--json").json
    assert submitted[0].output.name == "llama-int4"
    assert submitted[0].recipe.plan.size_bytes == planned["output"]["size_bytes"]
    assert [request.recipe.plan.methods for request in submitted] == [["guided"], ["mse"]]


@pytest.mark.parametrize(("key", "anyway"), [("f", "Measuring will take"), ("r", "fits RTX 3090")])
async def test_a_model_that_fits_as_it_is_says_so_at_once(start, llama, submitted, key, anyway):
    remember_target(Serve(gpu="3090"))
    async with start(llama) as user:
        await user.press(key)
        await user.sees_whole("already fits RTX 3090", "Leave it")
        await user.press("right enter")
        await user.sees_whole(anyway)
        assert not submitted and not user.app.queue.jobs


async def test_a_model_in_four_bits_is_left_alone(start, llama, tmp_path):
    async with start(quantize(llama, tmp_path / "out", group("linear", "W4A16"))) as user:
        await user.press("r")
        await user.until(lambda: "already quantized" in user.notices)
        assert user.app.screen is user.app.main


@pytest.mark.slow
async def test_with_a_gpu_it_measures_and_queues_the_best_that_fits(
    start, llama, cli, submitted, monkeypatch
):
    async def in_this_process(self, request, emit):
        return request.run_unrecorded()

    monkeypatch.setattr("mqtui.jobs.queue.JobQueue.run", in_this_process)
    card = card_with_room(llama, "", 300_000)
    remember_target(Serve(gpu=card, context=64))
    async with start(llama) as user:
        await user.sees("r  the best that fits (recommended)")
        await user.press("r")
        await user.sees_whole("measured first", "to measure, then")
        await user.press("enter")
        await user.until(lambda: submitted)
    plan = submitted[0].recipe.plan
    assert 0 <= plan.serving.free_bytes < 20_000
    assert (
        plan.size_bytes
        == cli("plan", llama, "--gpu", card, "--context", 64, "--json").json["output"]["size_bytes"]
    )
