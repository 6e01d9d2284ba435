"""Check that every bundled preset without calibration writes the shards that another version of mqtui writes.

    python benchmarks/same_bytes.py other/bin/python [--families llama qwen3_moe]

Each version runs the presets that the other one ships, on tiny random models, in one process.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FAMILIES = ("llama", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5")


def write_all(work):
    """Print the digests of the shards, by model and preset. It uses only what every version exports."""
    import mqtui

    digests = {}
    for model in sorted((work / "models").iterdir()):
        for path in sorted((work / "presets").glob("*.toml")):
            preset = mqtui.load_preset(path).model_copy(update={"runtimes": ()})
            with tempfile.TemporaryDirectory() as folder:
                try:
                    plan = mqtui.resolve(mqtui.open_checkpoint(model), preset)
                    if plan.needs_calibration:
                        continue
                    mqtui.run(plan, folder, smoke=False)
                except mqtui.InputError:
                    continue
                content = b"".join(shard.read_bytes() for shard in sorted(Path(folder).glob("*.safetensors")))
            digests[f"{path.stem} on {model.name}"] = hashlib.sha256(content).hexdigest()
    print(json.dumps(digests))


def digests_of(python, work):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        return json.loads(subprocess.check_output([python, __file__, "--write", work], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", help="an interpreter that has the other version")
    parser.add_argument("--families", nargs="+", default=FAMILIES)
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import tiny

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        locate = "import mqtui_presets; print(mqtui_presets.__path__[0], end='')"
        (work / "presets").symlink_to(subprocess.check_output([arguments.other, "-c", locate], text=True))
        for family in arguments.families:
            tiny.save(family, work / "models" / family)
        theirs, ours = digests_of(arguments.other, work), digests_of(sys.executable, work)
    differing = [job for job in theirs if ours.get(job) != theirs[job]]
    print(f"{len(theirs) - len(differing)} of {len(theirs)} outputs are the same", *differing, sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    write_all(Path(sys.argv[2])) if sys.argv[1:2] == ["--write"] else main()
