"""Check and time mqtui on this machine's GPU, and write one report. It stops within ten minutes.

    ./dev python benchmarks/gpu_report.py [--report gpu-report.md]

It needs 6 GB of disk and no network. Local paths are taken out of the report, so that it can be sent in.
Exits 1 if a step fails or runs out of time. Without a GPU, `--device cpu` tries the script itself.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import MQTUI

from mqtui.jobs.redaction import without_secrets

ROOT = Path(__file__).resolve().parents[1]
LIMIT_S = 590
LAST_LINES = 80


def steps(device, work):
    """Each with its share of the time that is left when it starts."""
    python, samples = sys.executable, "1" if device == "cpu" else "128"
    rates = "--alone", "--device", device, "--formats", "int4-signed", "fp8-channel", "nvfp4"
    blocks = work, "blocks", "--device", device, "--samples", samples
    yield "The machine", 0.2, [*MQTUI, "doctor"]
    yield (
        "Two calibrated blocks of Llama-8B's shape",
        0.5,
        [python, "benchmarks/calibration_cost.py", *blocks],
    )
    yield "Kernel rates", 0.3, [python, "benchmarks/kernel_speed.py", *rates]
    tests = "-m", "gpu", "-n", "4", "-q", "--tb=short", "tests/kernels", "tests/engine/test_gpu.py"
    yield "GPU tests", 1.0, [python, "-m", "pytest", *tests]


def run(command, limit_s):
    """The outcome, and what was printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}  # a step that is killed keeps what it printed
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(limit_s) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return outcome, "".join(log.readlines()[-LAST_LINES:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    deadline, sections, outcomes = time.monotonic() + LIMIT_S, [f"# mqtui on {arguments.device}"], set()
    with tempfile.TemporaryDirectory(prefix="gpu-report-", dir=arguments.report.resolve().parent) as work:
        places = {work: "WORK", sys.prefix: "ENVIRONMENT", str(ROOT): "CHECKOUT", str(Path.home()): "~"}
        for title, share, command in steps(arguments.device, work):
            started = time.monotonic()
            outcome, printed = run(command, share * (deadline - started))
            for place, stand_in in places.items():
                printed = printed.replace(place, stand_in)
            outcomes.add(outcome)
            print(heading := f"{title}: {outcome}, {time.monotonic() - started:.0f} s", file=sys.stderr)
            sections.append(f"## {heading}\n\n```\n{without_secrets(printed).rstrip()}\n```")
            arguments.report.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(arguments.report)
    return int(outcomes != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
