"""What is refused before a job starts, and that nothing of the user's is ever replaced."""

import os
import shutil

import pytest
from support.commands import digests, group, plan, write_preset

import mqtui
from mqtui.errors import errors_in
from mqtui.jobs import recipe
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.smoke import SmokeRequest
from mqtui.plan import destination

LATIN_1 = os.fsdecode(b"mod\xe8le")


def codes(request):
    return [problem.code for problem in errors_in(request.preflight())]


@pytest.fixture(scope="module")
def planned(llama):
    return plan(llama, group("mlp", "W8A8"))


@pytest.fixture(scope="module")
def finished(planned, tmp_path_factory):
    return mqtui.run(planned, tmp_path_factory.mktemp("finished") / "out", smoke=False)["output"]["path"]


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("o" * 300, "output-too-long"),
        ("é" * 125, "output-too-long"),  # the work folder's name is what would not fit
        (f"new/{'o' * 300}/out", "output-too-long"),
        ("deep/" * 900, "output-too-long"),
        ("loop", "output-unusable"),
        ("loop/out", "output-unusable"),
        ("pipe", "output-unusable"),
        ("pipe/out", "output-unusable"),
        ("linked", "output-unusable"),
        ("a\0b", "output-unusable"),
        (LATIN_1, "path-not-utf8"),
        ("", "output-in-use"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_path_that_cannot_be_an_output_is_refused(planned, tmp_path, monkeypatch, path, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "linked.mqtui-partial").symlink_to(tmp_path.parent)
    os.mkfifo(tmp_path / "pipe")
    assert codes(QuantizeRequest.of(planned, path, force=True)) == [code]


def test_a_folder_that_cannot_be_written_is_refused(planned, tmp_path, monkeypatch):
    monkeypatch.setattr(destination.os, "access", lambda path, mode: False)  # permissions do not bind root
    assert codes(QuantizeRequest.of(planned, tmp_path / "new/out")) == ["output-unwritable"]


def test_a_source_whose_name_is_not_utf8_can_be_planned_but_not_loaded(cli, llama, tmp_path):
    try:
        source = shutil.copytree(llama, tmp_path / LATIN_1)
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    quantizing = QuantizeRequest.of(plan(source, group("mlp", "W8A8")), tmp_path / "out")
    assert codes(quantizing) == codes(SmokeRequest(model=str(source))) == ["path-not-utf8"]
    for words in (("fit", source, "--bits", 8), ("quantize", "--input", source, "--select", "mlp")):
        assert cli(*words, "--json").json["problems"][0]["code"] == "path-not-utf8"


@pytest.mark.parametrize(
    ("file", "named"),
    [
        (".git/objects/ab/cd", ".git/"),
        ("eval/results.json", "eval/results.json"),
        ("mine.toml", "mine.toml"),
        ("adapter.safetensors", "adapter.safetensors"),
        ("generation_config.json", "generation_config.json"),
        ("config.json", "config.json"),
        ("mqtui.toml", "mqtui.toml"),
    ],
)
def test_force_refuses_and_names_a_file_that_was_added_or_edited(planned, output, file, named):
    (output / file).parent.mkdir(parents=True, exist_ok=True)
    (output / file).write_text('{"mine": true}')
    before = digests(output)
    with pytest.raises(mqtui.InputError, match=named) as refusal:
        mqtui.run(planned, output, force=True)
    assert refusal.value.code == "output-holds-other-files" and digests(output) == before


def test_force_refuses_a_link_and_another_tools_checkpoint(planned, output, llama, tmp_path):
    (output / "data").symlink_to(tmp_path)
    for folder in (output, shutil.copytree(llama, tmp_path / "fine-tuned")):
        assert codes(QuantizeRequest.of(planned, folder, force=True)) == ["output-holds-other-files"]


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "mqtui-manifest.json", ".DS_Store", "__pycache__/code.pyc"]
)
def test_damage_and_litter_do_not_stand_in_the_way_of_force(planned, output, file):
    (output / file).parent.mkdir(exist_ok=True)
    (output / file).write_bytes(b"\xff" * 100)
    assert codes(QuantizeRequest.of(planned, output, force=True)) == []


def test_a_file_added_while_the_job_runs_is_kept_and_so_is_the_work(planned, output):
    def add_a_file(event):
        if event.kind == "progress":
            (output / "notes.md").write_text("mine")

    with pytest.raises(mqtui.InputError, match=r"notes\.md"):
        QuantizeRequest.of(planned, output, force=True, smoke=False).run(add_a_file)
    assert (output / "notes.md").exists() and destination.draft_path(output).exists()


def test_a_finished_output_with_the_users_files_in_it_is_still_already_done(planned, output):
    (output / "notes.md").write_text("mine")
    assert mqtui.run(planned, output, smoke=False)["status"] == "already done"


def test_a_headless_run_neither_opens_nor_plans_a_second_time(cli, llama, tmp_path, monkeypatch):
    monkeypatch.delattr(recipe, "open_checkpoint")
    monkeypatch.delattr(recipe, "resolve")
    preset = write_preset(tmp_path / "p.toml", group("mlp", "W8A8"), model=str(llama), output="out")
    assert cli("run", preset, "--no-smoke").code == 0


def test_a_source_out_of_reach_is_a_problem_in_the_preflight_and_keeps_its_exit_code(monkeypatch):
    def unreachable(*address):
        raise mqtui.JobError("The Hub does not answer.", "Try later.", code="hub-unreachable")

    monkeypatch.setattr("mqtui.jobs.smoke.open_checkpoint", unreachable)
    request = SmokeRequest(model="org/name")
    assert codes(request) == ["hub-unreachable"]
    with pytest.raises(mqtui.JobError):
        request.run()
