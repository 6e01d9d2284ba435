"""Peak memory and time of sampling 1,000 records from a large file, in each format.

python data_memory.py WORK [--megabytes 300]

The Parquet file is one row group and the Arrow file one batch, which is the worst case.
"""

import argparse
import csv
import json
import random
import sys
from pathlib import Path

from processes import measure

SUFFIXES = ("txt", "jsonl", "json", "csv", "parquet", "arrow")
RECORD_BYTES = 4000
READ = """
import itertools, pathlib, sys
from mqtui.data.files import Files
from mqtui.data.sampling import Shuffled
assert list(itertools.islice(Shuffled(Files(pathlib.Path(sys.argv[1])), 0), 1000))
"""


def write(path, count):
    import pyarrow.ipc
    import pyarrow.parquet

    draws = random.Random(0)
    texts = [draws.randbytes(RECORD_BYTES // 2).hex() for _ in range(count)]
    with path.with_suffix(".csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["text"], *zip(texts)])
    path.with_suffix(".txt").write_text("\n".join(texts))
    path.with_suffix(".json").write_text(json.dumps([{"text": text} for text in texts]))
    path.with_suffix(".jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    table = pyarrow.table({"text": texts})
    pyarrow.parquet.write_table(table, path.with_suffix(".parquet"), row_group_size=count)
    with pyarrow.ipc.new_file(path.with_suffix(".arrow"), table.schema) as writer:
        writer.write_table(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--write", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    counts = {"small": 2000, "large": arguments.megabytes * 10**6 // RECORD_BYTES}
    arguments.work.mkdir(exist_ok=True)
    if arguments.write:
        for name, count in counts.items():
            write(arguments.work / name, count)
        return
    measure([sys.executable, *sys.argv, "--write"])  # a child's peak memory starts at its parent's
    for suffix in SUFFIXES:
        small, large = (
            measure([sys.executable, "-c", READ, arguments.work / f"{name}.{suffix}"]) for name in counts
        )
        peaks = ", then ".join(f"{own.peak_bytes / 1e6:.0f} MB" for own in (small, large))
        print(f"{suffix:8} {peaks} in {large.cpu_s:.1f} s")


if __name__ == "__main__":
    main()
