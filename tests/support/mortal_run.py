"""`mqtui` with small batches, which sends itself a signal once, at a chosen call.

python mortal_run.py MARKER SIGNAL MODULE:ATTRIBUTE CALL RANK ARGUMENTS...
"""

import importlib
import itertools
import os
import signal
import sys
from functools import reduce
from pathlib import Path

from mqtui.cli.main import main
from mqtui.engine import tasks

marker, signal_name, target, fatal_call, rank = sys.argv[1:6]
tasks.TASK_BYTES, tasks.BATCH_BYTES = 12_000, 200_000
module, _, path = target.partition(":")
*owners, name = path.split(".")
owner = reduce(getattr, owners, importlib.import_module(module))
original, calls = getattr(owner, name), itertools.count(1)


def mortal(*arguments, **options):
    if next(calls) == int(fatal_call) and os.environ.get("RANK", "0") == rank and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), getattr(signal, signal_name))
    return original(*arguments, **options)


setattr(owner, name, mortal)
del sys.argv[1:6]
sys.exit(main())
