import json

import pytest

from mqtui.checkpoint.local_paths import cut_paths, without_local_paths


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        ("  - path: /home/ada/acme/train.jsonl\n", "  - path: train.jsonl\n"),
        ("on the `/mnt/My Projects/acme/data` set", "on the `data` set"),
        ("base_model:adapter:/srv/acme/base/", "base_model:adapter:base"),
        ("[/acme/base](https://huggingface.co//acme/base)", "[base](https://huggingface.co/base)"),
        ("~/acme/run, ../acme/run and ./acme/run", "run, run and run"),
        (r"C:\Users\ada\acme\base", "base"),
        ("file:///home/ada/é/base", "base"),
        ("data/acme/train.parquet", "train.parquet"),
    ],
)
def test_a_path_keeps_only_its_last_part(text, cut):
    assert cut_paths(text) == cut


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/data/train.jsonl and http://localhost:8000/v1/chat/completions",
        "POST /v1/chat/completions, with -v ~/.cache/huggingface:/root/.cache/huggingface",
        '![plot](./figures/plot.png) <img src="./figures/plot.png"> </td></tr>',
        "![dot](data:image/png;base64,iVB+/Rw0/KGgo=)",
        "org/name, and/or 1/2/3, /think, 2 / 3 / 4",
        "mqtui run mqtui.toml --output ../reproduced",
    ],
)
def test_what_is_no_local_path_stays(text):
    assert cut_paths(text) == text


def test_a_config_keeps_its_labels_tokens_and_very_bytes():
    labels = {
        "id2label": {"0": "/Arts/Music"},
        "eos_token": "/a/b",
        "tower": "./parts/tower",
        "_name_or_path": "org/x",
    }
    content = json.dumps(labels, indent=7).encode()
    assert without_local_paths("config.json", content) == content


def test_a_token_for_the_hub_leaves_configs_and_cards():
    content = json.dumps({"use_auth_token": "hf_" + "madeUp" * 6}).encode()
    assert json.loads(without_local_paths("tokenizer_config.json", content)) == {"use_auth_token": None}
    assert b"madeUp" not in without_local_paths("README.md", content)


def test_a_path_that_the_models_code_may_open_can_be_spared():
    content = json.dumps({"text": {"_name_or_path": "runs/acme/x"}, "tower": "/acme/clip"}).encode()
    cut = [
        json.loads(without_local_paths("config.json", content, noted_only)) for noted_only in (True, False)
    ]
    assert cut == [{"text": {"_name_or_path": "x"}, "tower": tower} for tower in ("/acme/clip", "clip")]
