import itertools
import shutil
import tomllib

import pytest
from huggingface_hub import constants, hf_hub_download
from support import tiny
from support.commands import digests, group, quantize, write_preset
from support.hub import COMMIT, REPO, StandInHub

from mqtui import open_checkpoint
from mqtui.engine.io.downloads import Downloads

TOKEN = "hf_" + "s3cret" * 5


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.save("llama", tmp_path_factory.mktemp("served"), shard_size="200KB")
    (folder / "pytorch_model.bin").write_bytes(b"old weights")
    (folder / "README.md").write_text("A model card")
    return folder


@pytest.fixture(scope="module")
def expected(served, tmp_path_factory):
    return shards(quantize(served, tmp_path_factory.mktemp("expected") / "out", group("linear", "W8A8")))


@pytest.fixture
def hub(served, tmp_path, monkeypatch):
    with StandInHub(served) as server:
        server.replace_the_hub(monkeypatch, tmp_path / "cache")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def run(cli, tmp_path):
    return lambda *flags: cli(
        "run", "w8a8", "--model", REPO, "--output", tmp_path / "out", "--no-smoke", *flags
    )


def shards(folder):
    return {name: digest for name, digest in digests(folder).items() if name.endswith(".safetensors")}


def test_inspecting_downloads_no_weights_and_caches_the_headers(hub, cli):
    assert (
        cli("inspect", REPO).code
        == cli("plan", "w4a16", "--model", REPO).code
        == cli("verify", REPO).code
        == 0
    )
    headers = [path for _, path, ranged in hub.requests if ranged]
    assert not hub.whole_downloads()
    assert len(headers) == len(set(headers)) == len(open_checkpoint(REPO).shards)


@pytest.mark.parametrize(
    "address", [f"{REPO}@v1", f"https://huggingface.co/{REPO}/tree/v1", f"hf.co/{REPO}/blob/v1/config.json"]
)
def test_an_address_carries_its_revision(hub, address):
    assert open_checkpoint(address).source.revision == COMMIT
    assert hub.requests[0][1].endswith("/revision/v1")


def test_a_job_takes_only_the_files_it_needs_and_pins_the_revision(hub, run, expected, tmp_path):
    outcome = run()
    assert outcome.code == 0 and shards(tmp_path / "out") == expected
    assert not any(path.endswith(".bin") for _, path, _ in hub.requests)
    assert tomllib.loads((tmp_path / "out" / "mqtui.toml").read_text())["revision"] == COMMIT
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert TOKEN not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (401, "hf auth login"),
        (404, "Check the spelling"),
        ("gated", "Accept its terms"),
        (429, "429"),
        (500, "500"),
        ("cut", "connection"),
    ],
)
@pytest.mark.parametrize("where", ["/api/", "header", "download"])
def test_a_failing_hub_gives_advice_and_the_same_command_recovers(
    hub, run, expected, tmp_path, where, fault, advice
):
    if where == "download":
        open_checkpoint(REPO)
    hub.fault = lambda method, path, ranged: (
        fault if (where if where == "/api/" else "00002-of") in path else None
    )
    outcome = run()
    if outcome.code == 0:  # resuming a cut download can complete it, and a header can lie before the cut
        assert fault == "cut"
    else:
        assert advice in outcome.err and TOKEN not in outcome.err and not (tmp_path / "out").exists()
    hub.fault = lambda *request: None
    assert run().code == 0 and shards(tmp_path / "out") == expected


@pytest.mark.parametrize("fault", [429, 500, "no range"])
def test_passing_trouble_is_retried(hub, run, expected, tmp_path, fault):
    turns = itertools.cycle([fault, None])
    hub.fault = lambda method, path, ranged: next(turns) if "00002-of" in path and method == "GET" else None
    assert run().code == 0 and shards(tmp_path / "out") == expected


@pytest.mark.parametrize("fault", [None, "no range"])
def test_a_few_bytes_are_read_from_anywhere_in_a_shard(hub, served, fault):
    checkpoint = open_checkpoint(REPO)
    hub.fault, shard = lambda *request: fault, checkpoint.shards[0]
    assert checkpoint.source.read(shard, 70_000, 160) == (served / shard).read_bytes()[70_000:70_160]


def test_an_unknown_revision_is_named(hub, cli):
    outcome = cli("inspect", REPO, "--revision", "nope")
    assert outcome.code == 2 and "no revision 'nope'" in outcome.err


def test_offline_works_from_the_cache_and_otherwise_says_so(hub, run, cli, monkeypatch):
    assert run().code == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run("--force").code == 0
    assert "offline" in cli("inspect", "org/other").err


def uncache(tmp_path, pattern):
    (path,) = (tmp_path / "cache").glob(f"*/snapshots/*/{pattern}")
    path.unlink()


def test_offline_what_the_model_does_not_need_is_left_out_with_a_note(
    hub, run, expected, tmp_path, monkeypatch
):
    assert run().code == 0
    shutil.rmtree(tmp_path / "out")
    uncache(tmp_path, "README.md")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outcome = run()
    assert outcome.code == 0 and "README.md" in outcome.err and shards(tmp_path / "out") == expected
    assert (tmp_path / "out" / "tokenizer.json").exists() and not (
        tmp_path / "out" / "README.source.md"
    ).exists()


@pytest.mark.parametrize("file", ["tokenizer.json", "model-00003-of-*"])
def test_offline_what_the_model_needs_is_missed_before_the_work(hub, run, tmp_path, monkeypatch, file):
    assert run().code == 0
    shutil.rmtree(tmp_path / "out")
    uncache(tmp_path, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outcome = run("--json")
    assert outcome.code == 2 and outcome.json["problems"][0]["code"] == "not-cached"
    assert file.rstrip("*") in outcome.err and "Quantizing" not in outcome.err


@pytest.mark.parametrize("offline", [False, True])
def test_damaged_listings_and_headers_are_never_believed(hub, cli, user_folders, monkeypatch, offline):
    sound = cli("inspect", REPO, "--json").json
    for path in (user_folders / "cache/mqtui/hub").iterdir():
        path.write_bytes(path.read_bytes().replace(b"q_proj", b"x_proj").replace(b"model-0", b"model-9"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    outcome = cli("inspect", REPO, "--json")
    assert outcome.code != 0 if offline else outcome.json == sound


def test_a_given_max_kl_rules_out_dropping_the_source(hub, cli, tmp_path):
    preset = write_preset(tmp_path / "p.toml", group("linear", "W8A8"), smoke={"max_kl": 0.5})
    outcome = cli("run", preset, "--model", REPO, "--output", tmp_path / "out", "--drop-source")
    assert outcome.code == 2 and "cannot be checked" in outcome.err and not hub.whole_downloads()


def test_dropping_the_source_spares_what_was_cached_before(hub, run, expected, tmp_path, monkeypatch):
    first, *rest = open_checkpoint(REPO).shards
    hf_hub_download(REPO, first, revision=COMMIT)
    close, left = Downloads.close, []

    def closing(self, keep_files):
        left.append([path.name for path in tmp_path.glob("*/downloads-0/*")])
        close(self, keep_files)

    monkeypatch.setattr(Downloads, "close", closing)
    assert run("--drop-source").code == 0 and shards(tmp_path / "out") == expected
    assert [path.name for path in (tmp_path / "cache").rglob("*.safetensors")] == [first]
    assert len(hub.whole_downloads()) == 1 + len(rest) and left == [[".cache"]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out"]


def test_an_adapter_on_the_hub_is_pinned_and_downloaded_only_by_the_job(hub, llama, tmp_path):
    from support.adapters import save_adapter

    hub.folder = save_adapter(llama, tmp_path / "lora")
    checkpoint = open_checkpoint(llama, adapter=REPO)
    assert checkpoint.address == f"{llama} + {REPO}@{COMMIT}" and not hub.whole_downloads()
    output = quantize(checkpoint.address, tmp_path / "out", group("linear", "W8A8"))
    assert tomllib.loads((output / "mqtui.toml").read_text())["adapter"] == f"{REPO}@{COMMIT}"
    assert f"base_model: {REPO}\n" in (output / "README.md").read_text()
    assert shards(output) == shards(quantize(hub.folder, tmp_path / "local", group("linear", "W8A8")))


@pytest.mark.parametrize("model", [("--model", REPO), ("--set", f"model={REPO}")])
def test_a_revision_that_is_set_is_used_however_the_model_is_named(hub, cli, model):
    assert "no revision 'nope'" in cli("plan", "w8a8", "--set", "revision=nope", *model).err
