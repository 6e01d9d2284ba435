"""The real Hub client against a stand-in on loopback, with made-up tokens."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import save_file
from support import tiny
from support.commands import group, quantize
from support.writable_hub import READ_TOKEN, SIGNATURE, WRITE_TOKEN, Repo

from mqtui.events import Progress
from mqtui.jobs.publish import PublishRequest
from mqtui.verification.manifest import read_manifest
from mqtui.verification.ownership import foreign_files

REPO = "ada/tiny-int8"
pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("publish")
    source = tiny.save("llama", folder / "source", shard_size="300KB")
    (source / "README.md").write_text("---\nlicense: mit\n---\nThe source's card")
    return quantize(source, folder / "tiny-int8", group("linear", "W8A8"))


@pytest.fixture
def output(made, tmp_path):
    return shutil.copytree(made, tmp_path / "output")


def writes(hub):
    return [request for request in hub.requests if request[0] != "GET" and "validate" not in request[1]]


def codes(outcome):
    return [problem["code"] for problem in outcome.json["problems"]]


def test_it_arrives_whole_and_private_in_one_commit(cli, hub, output, tmp_path):
    outcome = cli("publish", output, "tiny-int8", "--json")
    repo = hub.repos[REPO]
    assert (outcome.code, outcome.json["status"], outcome.json["commit"]) == (0, "published", repo.sha)
    assert (repo.private, repo.commits) == (True, 2)
    assert repo.files.keys() - {".gitattributes"} == {path.name for path in output.iterdir()}

    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.license, card.data.base_model_relation) == ("mit", "quantized")
    assert f"vllm serve {REPO}" in card.text and "THIS_MODEL" not in card.text
    assert not any(str(tmp_path.parent).encode() in content for content in repo.files.values())

    (copy := tmp_path / "download").mkdir()
    for file in repo.files.keys() - {".gitattributes"}:
        (copy / file).write_bytes(repo.files[file])
    assert cli("verify", copy).code == 0 and not foreign_files(copy, None)
    tiny.load(copy)


def test_publishing_again_changes_only_what_differs(cli, hub, output):
    cli("publish", output, REPO)
    received = list(hub.received)
    again = cli("publish", output, REPO, "--json")
    assert (again.json["status"], codes(again)) == ("already published", [])
    (output / "README.md").write_text("My own words")
    edited = cli("publish", output, REPO, "--public", "--json")
    repo = hub.repos[REPO]
    assert (repo.files["README.md"], repo.private, repo.commits) == (b"My own words", False, 3)
    assert hub.received == received and codes(edited) == ["exposes-history", "card-replaced"]


def test_an_upload_that_is_cut_off_resumes(cli, hub, output):
    hub.fault = lambda method, path: "cut" if method == "PUT" and len(hub.received) == 2 else None
    outcome = cli("publish", output, REPO, "--json")
    assert (outcome.code, codes(outcome)) == (1, ["hub-unreachable"])
    assert SIGNATURE not in outcome.out + outcome.err and WRITE_TOKEN not in outcome.out + outcome.err
    assert list(hub.repos[REPO].files) == [".gitattributes"]

    hub.fault, events = lambda method, path: None, []
    assert PublishRequest(folder=output, repo=REPO).run(events.append).status == "published"
    shards = read_manifest(output).shards
    assert len(shards) > 2 and hub.received == [shard.sha256 for shard in shards]
    bar = [event for event in events if isinstance(event, Progress) and event.label == "Uploading"]
    assert [event.done for event in bar] == sorted({event.done for event in bar})
    assert bar[-1].done == bar[-1].total == sum(path.stat().st_size for path in output.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("token", "repo", "code"),
    [
        ("", REPO, "hub-no-token"),
        ("hf_expired", REPO, "hub-token-invalid"),
        (READ_TOKEN, REPO, "hub-no-permission"),
        (WRITE_TOKEN, "stranger/new", "hub-no-permission"),
        (WRITE_TOKEN, "stranger/theirs", "hub-no-permission"),
        (WRITE_TOKEN, "lab/new", "hub-no-permission"),
        (WRITE_TOKEN, "ada/open", "repository-public"),
        (WRITE_TOKEN, "ada/two/parts", "bad-repository"),
    ],
)
def test_a_refusal_comes_before_any_upload(token, repo, code, cli, hub, output, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repos |= {"stranger/theirs": Repo(writable=False), "ada/open": Repo(private=False)}
    outcome = cli("publish", output, repo, "--json")
    assert (outcome.code, codes(outcome)) == (2, [code])
    assert not hub.received and len(hub.repos) == 2


def test_another_model_is_replaced_only_on_request(cli, hub, output):
    theirs = {"model.safetensors": b"other weights", "config.json": b"{}", "chat_template.jinja": b"theirs"}
    repo = hub.repos[REPO] = Repo(files=Repo().files | theirs)
    refused = cli("publish", output, REPO, "--json")
    assert (refused.code, codes(refused), writes(hub)) == (2, ["repository-taken"], [])
    assert "--replace" in refused.err
    replaced = cli("publish", output, REPO, "--replace", "--json")
    assert replaced.json["deleted"] == ["chat_template.jinja", "model.safetensors"]
    assert repo.files.keys() == {".gitattributes", *(path.name for path in output.iterdir())}


def test_a_commit_by_someone_else_meanwhile_is_not_overwritten(cli, hub, output):
    def someone_commits(method, path):
        if method == "PUT":
            hub.repos[REPO].commits += 1

    hub.fault = someone_commits
    outcome = cli("publish", output, REPO)
    assert outcome.code == 1 and "A commit has happened since" in outcome.err
    assert list(hub.repos[REPO].files) == [".gitattributes"]


def test_a_dry_run_lists_the_files_and_writes_nothing(cli, hub, output, monkeypatch):
    (output / "notes.txt").write_text("Not for strangers")
    (output / "plot.png").write_bytes(b"picture")
    with (output / "README.md").open("a") as card:
        card.write("![KL](plot.png)")
    outcome = cli("publish", output, REPO, "--dry-run")
    assert (outcome.code, writes(hub)) == (0, []) and "Would publish" in outcome.out
    assert "plot.png" in outcome.out and "notes.txt" not in outcome.out and "notes.txt" in outcome.err
    monkeypatch.delenv("HF_TOKEN")
    hub.requests.clear()
    assert "hub-no-token" in codes(cli("publish", output, REPO, "--dry-run", "--json")) and not hub.requests


def flip_a_bit(output):
    shard = max(output.glob("*.safetensors"))
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)


def fail_the_smoke_test(output):
    manifest = json.loads((output / "mqtui-manifest.json").read_text())
    manifest["smoke"] |= {"status": "failed", "kl": 2.0}
    (output / "mqtui-manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (flip_a_bit, "checksum-wrong"),
        (fail_the_smoke_test, "smoke-failed"),
        (lambda output: max(output.glob("*.safetensors")).unlink(), "shard-missing"),
        (lambda output: (output / "tokenizer.json").unlink(), "output-damaged"),
        (lambda output: save_file({"mtp.w": torch.ones(1)}, output / "mtp.safetensors"), "shard-unlisted"),
    ],
)
def test_a_damaged_checkpoint_never_reaches_the_hub(damage, code, cli, hub, output):
    damage(output)
    outcome = cli("publish", output, REPO, "--json")
    assert (outcome.code, hub.requests) == (1, []) and code in codes(outcome)


def test_a_hub_id_is_no_folder(cli, hub):
    outcome = cli("publish", "ada/elsewhere", REPO, "--json")
    assert (outcome.code, codes(outcome), hub.requests) == (2, ["not-a-checkpoint"], [])


@pytest.mark.parametrize("content", [None, "{", "{}"])
def test_without_a_sound_manifest_nothing_is_published(content, cli, hub, output):
    manifest = output / "mqtui-manifest.json"
    manifest.write_text(content) if content else manifest.unlink()
    outcome = cli("publish", output, REPO, "--json")
    assert (outcome.code, codes(outcome), hub.requests) == (2, ["manifest-unusable"], [])


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
@pytest.mark.parametrize(("metadata", "said"), [("license: mine", "must be one of"), ("tags: [", "YAML")])
def test_a_faulty_card_is_refused_before_any_weights(metadata, said, flags, cli, hub, output):
    (output / "README.md").write_text(f"---\n{metadata}\n---\n")
    outcome = cli("publish", output, REPO, *flags)
    assert (outcome.code, writes(hub)) == (2, []) and said in outcome.err


@pytest.mark.parametrize("place", ["files", "history", "branches"])
def test_opening_a_repository_names_whatever_else_it_holds(place, cli, hub, output):
    cli("publish", output, REPO)
    repo, private = hub.repos[REPO], {"customers.csv": b"Ada"}
    getattr(repo, place).update(private if place == "files" else {"f" * 40: private})
    refused = cli("publish", output, REPO, "--public", "--json")
    assert (refused.code, codes(refused), repo.private) == (2, ["exposes-other-files"], True)
    allowed = cli("publish", output, REPO, "--public", "--expose-all")
    assert not repo.private and "customers.csv" in refused.err and "customers.csv" in allowed.err


def test_a_replaced_model_or_an_unreadable_history_keeps_a_repository_private(cli, hub, output):
    hub.repos[REPO] = Repo(files={max(output.glob("*.safetensors")).name: b"a private model"})
    assert "earlier versions of model-" in cli("publish", output, REPO, "--replace", "--public").err
    hub.repos[REPO] = Repo()
    hub.fault = lambda method, path: 404 if "commits" in path else None
    assert "cannot be checked" in cli("publish", output, REPO, "--public").err and hub.repos[REPO].private


def test_publishing_again_removes_only_what_mqtui_put_there_and_nobody_changed(cli, hub, output):
    for name in ("LICENSE", "NOTICE"):
        (output / name).write_text("Terms")
    cli("publish", output, REPO)
    repo = hub.repos[REPO]
    repo.files |= {"NOTICE": b"Edited on the Hub", "results.json": b"{}"}
    for name in ("LICENSE", "NOTICE"):
        (output / name).unlink()
    assert cli("publish", output, REPO, "--json").json["deleted"] == ["LICENSE"]
    assert repo.files.keys() & {"LICENSE", "NOTICE", "results.json"} == {"NOTICE", "results.json"}


@pytest.mark.parametrize(("statuses", "code"), [([429, 500, 503], 0), ([400], 1), ([502] * 9, 1)])
def test_the_commit_is_tried_again_only_while_that_may_help(statuses, code, cli, hub, output):
    answers = iter(statuses)
    hub.fault = lambda method, path: next(answers, None) if "/commit/" in path else None
    outcome = cli("publish", output, REPO)
    assert outcome.code == code and ("Out of order" in outcome.err) == bool(code)


@pytest.mark.parametrize("xet", [False, True])
def test_the_hubs_reason_for_refusing_weights_reaches_the_user(xet, cli, hub, output, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not xet)
    hub.fault = lambda method, path: 403 if "xet-write-token" in path or "objects/batch" in path else None
    outcome = cli("publish", output, REPO, "--json")
    assert codes(outcome) == ["hub-refused"] and "Out of order" in outcome.err and "login" not in outcome.err
    assert any("xet" in path for _, path in hub.requests) == xet
