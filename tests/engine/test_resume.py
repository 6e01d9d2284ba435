import errno
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import tiny
from support.commands import digests, group, write_preset

from mqtui.engine.io import output as output_module
from mqtui.engine.io.journal import FinishedWork, read_journals
from mqtui.engine.stream import Streamer

MORTAL = Path(__file__).parents[1] / "support" / "mortal_run.py"
COMMIT = "mqtui.engine.io.output:Output.commit"


class Job:
    """A run that replaces an earlier output, beside the result of an unbroken one."""

    def __init__(self, folder, llama, cli):
        self.folder, self.cli, self.output = folder, cli, folder / "out"
        self.source = shutil.copytree(llama, folder / "source")
        self.preset = write_preset(
            folder / "p.toml", group("mlp", "W4A16"), group("attention", "NVFP4A16"), model="source"
        )
        self.words = ["run", str(self.preset), "--output", str(self.output), "--no-smoke", "--force"]
        assert cli("run", "w8a8", "--model", self.source, "--output", self.output, "--no-smoke").code == 0
        self.earlier, self.original = digests(self.output), digests(self.source)

    def finishes_like_an_unbroken_run(self):
        outcome = self.cli(*self.words)
        assert (
            outcome.code
            == self.cli("run", self.preset, "--output", self.folder / "unbroken", "--no-smoke").code
            == 0
        )
        assert digests(self.output) == digests(self.folder / "unbroken")
        assert not list(self.folder.glob("*mqtui*"))
        return outcome


@pytest.fixture
def job(tmp_path, llama, cli):
    return Job(tmp_path, llama, cli)


def fill_the_disk(patch, after_writes):
    write, calls = output_module.write_pieces, itertools.count()

    def failing(path, pieces):
        if next(calls) >= after_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return write(path, pieces)

    patch.setattr(output_module, "write_pieces", failing)


def interrupt(job, monkeypatch):
    commit = output_module.Output.commit

    def commit_only_two(self, *arguments):
        if len(self.done) == 2:
            raise KeyboardInterrupt
        commit(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(output_module.Output, "commit", commit_only_two)
        assert job.cli(*job.words).code == 130


@pytest.mark.parametrize(
    ("signal_name", "target", "call", "code"),
    [
        ("SIGKILL", "mqtui.engine.io.output:make_durable", 1, -signal.SIGKILL),
        ("SIGKILL", COMMIT, 3, -signal.SIGKILL),
        ("SIGKILL", "mqtui.engine.io.small_files:make_durable", 1, -signal.SIGKILL),
        ("SIGKILL", "pathlib:Path.rename", 2, -signal.SIGKILL),
        ("SIGINT", COMMIT, 2, 130),
        ("SIGTERM", "mqtui.engine.io.output:write_pieces", 40, 130),
    ],
    ids=["creating", "streaming", "finishing", "between the renames", "ctrl-c", "terminated"],
)
def test_a_killed_run_resumes_to_the_same_bytes(job, signal_name, target, call, code):
    command = [
        sys.executable,
        "-P",
        MORTAL,
        job.folder / "killed",
        signal_name,
        target,
        str(call),
        "0",
        *job.words,
    ]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell ignores it
    killed = subprocess.run(command, capture_output=True, text=True, timeout=300, preexec_fn=heed_ctrl_c)
    assert killed.returncode == code and "Traceback" not in killed.stderr
    earlier = job.output if "rename" not in target else job.folder / "out.mqtui-partial" / "replaced"
    assert digests(earlier) == job.earlier and digests(job.source) == job.original
    job.finishes_like_an_unbroken_run()


@pytest.mark.parametrize("after_writes", [0, 40])
def test_a_full_disk_spares_the_earlier_output(job, monkeypatch, after_writes):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, after_writes)
        outcome = job.cli(*job.words)
    assert outcome.code == 1 and "No space left" in outcome.err and digests(job.output) == job.earlier
    job.finishes_like_an_unbroken_run()


def test_a_resume_redoes_only_what_was_not_durable(job, monkeypatch):
    interrupt(job, monkeypatch)
    journal = job.folder / "out.mqtui-partial" / "journal-0"
    committed = len(journal.read_text().strip().splitlines())
    journal.write_text(journal.read_text()[:-5])  # the last line was cut by the crash
    keys, run = [], Streamer.run
    monkeypatch.setattr(
        Streamer,
        "run",
        lambda self, batches, *rest: (
            keys.append([batch.key for batch in batches]),
            run(self, batches, *rest),
        ),
    )
    assert "Resuming" in job.finishes_like_an_unbroken_run().err
    resumed, unbroken = keys
    assert committed > 1 and resumed == unbroken[committed - 1 :]


def test_a_journal_of_another_version_is_not_believed(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mqtui.engine.io.journal._VERSION", 1)
        interrupt(job, monkeypatch)
    assert read_journals(job.folder / "out.mqtui-partial") == FinishedWork()
    job.finishes_like_an_unbroken_run()


@pytest.mark.parametrize("change", ["preset", "source", "version"])
def test_old_work_is_never_mixed_in(job, monkeypatch, change):
    interrupt(job, monkeypatch)
    if change == "preset":
        job.preset.write_text(job.preset.read_text().replace('"mse"', '"rtn"'))
    elif change == "source":
        shard = job.source / "model.safetensors"
        status = shard.stat()
        tiny.rewrite(
            job.source, job.source, {name: -tensor for name, tensor in tiny.tensors(job.source).items()}
        )
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        monkeypatch.setattr("mqtui.verification.manifest.version", lambda package: "99")
    assert "Starting afresh" in job.finishes_like_an_unbroken_run().err


@pytest.mark.parametrize("fatal_call", [0, 2], ids=["unbroken", "a rank is killed"])
@pytest.mark.slow
def test_two_torchrun_agents_give_the_bytes_of_one_process(job, fatal_call):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--max-restarts=3",
    ]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    script = [MORTAL, job.folder / "killed", "SIGKILL", COMMIT, str(fatal_call), "1", *job.words, "--json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}
    agents = [
        subprocess.Popen([*launcher, *script], stdout=subprocess.PIPE, text=True, env=environment)
        for _ in range(2)
    ]
    try:
        reports = "".join(agent.communicate(timeout=240)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0] and reports.count('"ranks": 2') == 1
    assert (job.folder / "killed").exists() == bool(fatal_call)
    job.words.remove("--force")
    assert "already" in job.finishes_like_an_unbroken_run().out
