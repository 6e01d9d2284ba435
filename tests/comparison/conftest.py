import json

import pytest
from support.commands import group, quantize

SCHEMES = {"int4": group("linear", "W4A16", group_size=32), "int8": group("linear", "W8A8")}
SCHEMES["fp8"] = group("linear", "FP8_DYNAMIC")


@pytest.fixture(scope="session")
def made(llama, tmp_path_factory):
    """Candidates for the tiny Llama, by name. Shared, so copy one before changing it."""
    folder = tmp_path_factory.mktemp("candidates")
    return {name: quantize(llama, folder / name, scheme) for name, scheme in SCHEMES.items()}


@pytest.fixture
def compare(cli, llama):
    def compare(*words, against=llama, answers=0):
        return cli("compare", *words, "--against", against, "--max-new-tokens", answers, "--json")

    return compare


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="data.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return tmp_path / name

    return write
