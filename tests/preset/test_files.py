import re
from pathlib import Path

import pytest
from compressed_tensors.quantization import preset_name_to_scheme

from mqtui import InputError, load_preset
from mqtui.checkpoint.declared import parse_declared
from mqtui.formats.schemes import SHORTHANDS, make_scheme
from mqtui.locations import presets_folder
from mqtui.preset.files import bundled_presets, parse_preset, preset_table, preset_text, save_preset
from mqtui.preset.selectors import parse_layers

ROOT = Path(__file__).parents[2]
CLEAN = """version = 3
exclude = ["mtp"]
runtimes = ["tensorrt-llm"]

[[group]]
select = ["mlp"]
layers = "0"
scheme = "W4A16"
group_size = 32
method = "gptq"

[[group]]
select = ["attention"]
format = "int8"
activation_bits = 8
strategy = "channel"
scale_dtype = "fp32"
"""
AS_TYPED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "letter case": CLEAN.replace("W4A16", "w4a16")
    .replace("int8", "INT8")
    .replace("mlp", "MLP")
    .replace("gptq", "GPTQ"),
    "hyphens": CLEAN.replace("group_size", "group-size").replace("activation_bits", "activation-bits"),
    "one string for a list": re.sub(r'\[("[\w-]+")\]', r"\1", CLEAN),
    "numbers and text": CLEAN.replace('"0"', "0").replace("32\n", '"32"\n'),
    "torch's dtype names": CLEAN.replace("fp32", "float32"),
    "no version": CLEAN.replace("version = 3\n", ""),
}


@pytest.mark.parametrize("text", AS_TYPED.values(), ids=AS_TYPED)
def test_a_preset_as_people_type_it_equals_the_clean_one(tmp_path, text):
    (tmp_path / "my preset.toml").write_bytes(text.encode())
    assert preset_table(load_preset(tmp_path / "my preset.toml")) == preset_table(parse_preset(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("group_size", "grup_size", "group 1: unknown key grup_size = 32. Did you mean group_size"),
        ('"W4A16"', '"W4A61"', "group 1: scheme = 'W4A61': unknown value. Did you mean W4A16"),
        ('select = ["mlp"]', 'targets = ["Linear"]', "Write it as select"),
        ("exclude", "ignore", "Write it as exclude"),
        ('"channel"', '"group"', "strategy = 'group' does not go with int8"),
        ("= 32", "= 0", "group_size = 0"),
        ("= 32", "= true", "a number is needed"),
        ("= 32", "= 32\ngroup-size = 64", "group_size is given twice"),
        ('"0"', '"3-1"', 'Write "1-3"'),
        ('["mlp"]', '["re:(mlp"]', "not a valid regex"),
        ('["mlp"]', "[]", "the list is empty"),
        ("version = 3", "version = 4", "Upgrade mqtui"),
        ('"W4A16"', "W4A16", "scheme = W4A16"),
        ('"fp32"', '"fp32"\noutput = "out"', "Move it above the first [table]"),
        ('"fp32"', '"fp32"\ngroup_size = 64', 'needs strategy = "group"'),
        ('"fp32"', '"fp32"\nsymmetric = false', "symmetric = false needs"),
        ('"W4A16"', '"NVFP4"', "groups of 16"),
        ("version = 3", "trust_remote_code = true", "unknown key trust_remote_code"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, old, new, advice):
    (tmp_path / "p.toml").write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=re.escape(advice)) as caught:
        load_preset(tmp_path / "p.toml")
    assert "p.toml" in str(caught.value)
    assert all(problem.remedy and problem.remedy not in problem.cause for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [("32768", 32768), ('"32K"', 32768), ('"32,768"', 32768), ('"1.5k"', 1536), ('"1m"', 2**20)],
)
def test_a_context_is_read_as_model_cards_write_it(typed, tokens):
    preset = parse_preset(f"[serve]\ngpu = 4090\ncontext = {typed}")
    assert preset_table(parse_preset(preset_text(preset)))["serve"] == {"gpu": "4090", "context": tokens}


@pytest.mark.parametrize("typed", ['"32.768"', '"lots"', "0", "true", '"-4k"'])
def test_an_unclear_context_is_refused(typed):
    with pytest.raises(InputError, match=r"serve\.context"):
        parse_preset(f"[serve]\ncontext = {typed}")


@pytest.mark.parametrize(
    ("start", "decodes"),
    [
        ("version = 1", True),
        ("version = 1\nDecode-Foreign = false", False),
        ('Version = "2"', False),
        ("version = 2\ndecode_foreign = true", True),
    ],
)
def test_any_version_keeps_its_meaning_and_is_saved_as_the_current_one(start, decodes):
    preset = parse_preset(f'{start}\n[[Group]]\nselect = "mlp"\nscheme = "W8A8"\nchunk-size = 64')
    saved = preset_text(preset)
    assert preset.decode_foreign == decodes
    assert saved.startswith("version = 3\n")
    assert "chunk" not in saved
    assert parse_preset(saved) == preset


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("keys", "spelled_out"),
    [
        ('scheme = "W4A16"', {"group_size": 128, "signed_scales": False, "method": "mse"}),
        ('format = "int3"\nstrategy = "group"\nMethod = "gptq"', {"group_size": 32, "method": "gptq"}),
        ('scheme = "W4A16"\nsigned-scales = true', {"signed_scales": True}),
        ('scheme = "W8A16"\nstrategy = "channel"', {"group_size": None, "signed_scales": False}),
        ('scheme = "NVFP4"', {"group_size": None, "method": "mse"}),
        ('format = "keep"\nmethod = "mse"\nsigned_scales = false', {"format": "keep"}),
    ],
)
def test_an_older_preset_gets_its_old_defaults_spelled_out(version, keys, spelled_out):
    (group,) = parse_preset(f'version = {version}\n[[group]]\nselect = "mlp"\n{keys}').groups
    assert {key: getattr(group, key) for key in spelled_out} == spelled_out


def test_a_preset_without_a_version_leaves_the_choices_to_the_plan():
    preset = parse_preset('[[group]]\nselect = "mlp"\nformat = "int4"')
    (group,) = preset.groups
    assert (group.method, group.group_size, group.signed_scales) == ("auto", None, None)
    assert group.target().label == "W4A16 g32" and not preset.decode_foreign


@pytest.mark.parametrize("line", ["max_kl = 0.5", "max_kl = inf", "default_max_kl = inf"])
def test_a_limit_on_kl_survives_saving(line):
    assert line in preset_text(parse_preset(f"[smoke]\n{line}"))


def test_every_bundled_file_has_a_goal():
    assert sorted(bundled_presets()) == sorted(path.stem for path in (ROOT / "presets").glob("*.toml"))


def test_layers_count_from_either_end():
    assert parse_layers("First 2, last 1", 30) == {0, 1, 29}
    assert parse_layers("first 9", 3) == parse_layers("all", 3) == {0, 1, 2}


@pytest.mark.parametrize(
    ("content", "advice"),
    [(CLEAN.encode("utf-16"), "Save it as UTF-8"), (b"#" * 4_000_001, "limit")],
    ids=["utf16", "huge"],
)
def test_a_file_that_is_no_preset_is_refused(tmp_path, content, advice):
    (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(InputError, match=advice):
        load_preset(tmp_path / "p.toml")


@pytest.mark.parametrize("name", SHORTHANDS)
def test_scheme_names_mean_what_compressed_tensors_means(name):
    theirs = preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
    assert parse_declared({"config_groups": {"g": theirs}}).groups[0].scheme == make_scheme(*SHORTHANDS[name])


@pytest.mark.parametrize("name", bundled_presets())
def test_a_bundled_preset_loads_by_name_and_survives_saving(name):
    preset = load_preset(name)
    assert preset.groups
    assert preset_table(parse_preset(preset_text(preset))) == preset_table(preset)


def test_a_users_preset_loads_by_name():
    save_preset(parse_preset(CLEAN), presets_folder() / "mine.toml")
    assert load_preset("mine").exclude == ("mtp",)


def test_relative_paths_follow_a_preset_that_is_saved_elsewhere(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "p.toml").write_text(
        'model = "model"\nadapter = "model"\noutput = "out"\n[calibration]\ndata = "text.txt"'
    )
    save_preset(load_preset(tmp_path / "p.toml"), tmp_path / "elsewhere" / "p.toml")
    moved = load_preset(tmp_path / "elsewhere" / "p.toml")
    paths = [
        moved.locate(path) for path in (moved.model, moved.adapter, moved.output, moved.calibration.data)
    ]
    assert paths == [tmp_path / "model", tmp_path / "model", tmp_path / "out", tmp_path / "text.txt"]


def test_every_preset_in_the_docs_is_valid():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    blocks = [
        (page, block) for page in pages for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S)
    ]
    assert blocks
    for page, block in blocks:
        parse_preset(block, page.name)
