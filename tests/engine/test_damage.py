"""Whatever happens to an interrupted job's files, the next run gives the bytes of an unbroken one."""

import os
import shutil

import pytest
from support.commands import INT4, digests, execute, make_plan
from support.tiny import save_narrow

from mqtui.checkpoint.digests import SourceWatch
from mqtui.engine.io.output import Output
from mqtui.errors import JobError
from mqtui.events import Note

PLAIN = {"select": "linear", **INT4}
GPTQ = PLAIN | {"method": "gptq"}
FIRST = "model.layers.0.mlp.down_proj.weight_packed"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_narrow("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=8)


class Job:
    def __init__(self, original, folder, monkeypatch):
        self.source, self.folder, self.patch = (
            shutil.copytree(original, folder / "source"),
            folder,
            monkeypatch,
        )
        self.work = folder / "out.mqtui-partial"
        self.shard = self.work / "checkpoint/model.safetensors"

    def plan(self):
        return make_plan(self.source, self.group, calibration={"samples": 2, "sequence_length": 8})

    def interrupt(self, group, commits=4, digested=True):
        self.group, commit, news = group, Output.commit, SourceWatch.news

        def commit_some(output, *arguments):
            if len(output.done) == commits:
                raise KeyboardInterrupt
            commit(output, *arguments)

        def timely_news(watch):
            watch.readings()
            return [reading for reading in news(watch) if digested or not reading.digest]

        with self.patch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Output, "commit", commit_some)
            patch.setattr(SourceWatch, "news", timely_news)
            execute(self.plan(), self.folder / "out")

    def finish(self):
        """The notes of the resumed run, and how many pieces of work it spared."""
        commit, keys = Output.commit, []
        self.patch.setattr(Output, "commit", lambda *call: (keys.append(call[1]), commit(*call)))
        events = execute(self.plan(), self.folder / "out")
        resumed_count = len(keys)
        execute(self.plan(), self.folder / "unbroken")
        assert digests(self.folder / "out") == digests(self.folder / "unbroken")
        notes = " ".join(event.message for event in events if isinstance(event, Note))
        return notes, len(keys) - 2 * resumed_count


@pytest.fixture
def job(original, tmp_path, monkeypatch):
    return Job(original, tmp_path, monkeypatch)


def flip(path, at):
    """One bit, in place and with the times restored."""
    status = path.stat()
    with path.open("r+b") as stream:
        stream.seek(at)
        byte = stream.read(1)[0]
        stream.seek(at)
        stream.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(("group", "spared"), [(PLAIN, 3), (GPTQ, 0)], ids=["streamed", "calibrated"])
def test_a_flipped_bit_in_finished_work_is_redone(job, group, spared):
    job.interrupt(group)
    flip(job.shard, job.plan().tensors[FIRST].offset)
    notes, found = job.finish()
    assert f"damaged, so it is done again: {FIRST}" in notes and found == spared


@pytest.mark.parametrize(
    ("harm", "spared"),
    [
        (lambda job: flip(job.shard, 20), 4),
        (lambda job: (job.work / "checkpoint/stray.json").touch(), 4),
        (lambda job: os.truncate(job.shard, 100), 0),
        (lambda job: job.shard.unlink(), 0),
        (lambda job: shutil.rmtree(job.work / "checkpoint"), 0),
        (lambda job: (job.work / "fingerprint").write_bytes(b"\xff" * 64), 0),
        (lambda job: (job.work / "journal-0").write_bytes(b"\xff\n[]\n{}"), 0),
        (
            lambda job: flip(job.work / "journal-0", (job.work / "journal-0").read_bytes().index(b"\n") + 99),
            1,
        ),
    ],
    ids=["header", "stray file", "cut shard", "no shard", "no folder", "fingerprint", "noise", "second line"],
)
def test_other_damage_costs_only_what_it_touched(job, harm, spared):
    job.interrupt(PLAIN)
    harm(job)
    assert job.finish()[1] == spared


def test_work_is_checked_again_after_each_interruption(job):
    job.interrupt(PLAIN, commits=2)
    job.interrupt(PLAIN, commits=4)
    flip(job.shard, job.plan().tensors[FIRST].offset)
    assert job.finish()[1] == 3


@pytest.mark.parametrize(
    "harm",
    [lambda path: flip(path, path.stat().st_size // 2), lambda path: os.truncate(path, 999), os.unlink],
    ids=["flipped", "cut", "gone"],
)
def test_a_damaged_calibration_state_is_made_again(job, harm):
    job.interrupt(GPTQ)
    harm(job.work / "calibration/before-step-4.pt")
    assert "saved state is damaged" in job.finish()[0]


def move(job):
    job.source = job.source.rename(job.folder / "moved")


@pytest.mark.parametrize("group", [PLAIN, GPTQ], ids=["streamed", "calibrated"])
@pytest.mark.parametrize(
    "change",
    [
        lambda job: [path.chmod(0o440) for path in job.source.iterdir()],
        lambda job: [os.utime(path, (0, 0)) for path in job.source.iterdir()],
        lambda job: (job.source / "README.md").write_text("A new card"),
        move,
    ],
    ids=["chmod", "touch", "model card", "move"],
)
def test_a_change_that_leaves_the_weights_alone_keeps_the_work(job, group, change):
    job.interrupt(group)
    change(job)
    assert job.finish()[1] == 4


@pytest.mark.parametrize("digested", [True, False], ids=["digest known", "digest not yet taken"])
def test_a_changed_weight_never_keeps_it(job, digested):
    job.interrupt(PLAIN, digested=digested)
    flip(job.source / "model.safetensors", job.plan().checkpoint.tensors["model.embed_tokens.weight"].offset)
    (job.source / "model.safetensors").chmod(0o440)
    assert job.finish()[1] == 0


def test_a_weight_that_changes_during_the_job_fails_it(job, monkeypatch):
    job.group, readings = PLAIN, SourceWatch.readings
    offset = job.plan().checkpoint.tensors["model.embed_tokens.weight"].offset
    with monkeypatch.context() as patch, pytest.raises(JobError, match="source changed"):
        patch.setattr(
            SourceWatch,
            "readings",
            lambda watch: (readings(watch), flip(job.source / "model.safetensors", offset))[0],
        )
        execute(job.plan(), job.folder / "out")
    assert job.finish()[1] == 0


def test_a_finished_output_goes_by_the_sources_bytes(original, tmp_path, cli):
    source = shutil.copytree(original, tmp_path / "source")
    words = ["run", "w8a8", "--model", source, "--output", tmp_path / "out", "--no-smoke", "--json"]
    assert cli(*words).json["status"] == "done"
    os.utime(source / "model.safetensors", (0, 0))
    assert cli(*words).json["status"] == "already done"
    (tmp_path / "out/tokenizer.json").unlink()
    assert cli(*words).json["problems"][0]["code"] == "output-damaged"
    flip(source / "model.safetensors", (source / "model.safetensors").stat().st_size - 4)
    refused = cli(*words)
    assert refused.code == 2 and refused.json["problems"][0]["code"] != "output-damaged"
