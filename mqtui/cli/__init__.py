"""The command line: one file a command. A flag's `dest` is the field that it sets in a job's request."""

import json
import sys

from mqtui.errors import WINDOWS, InputError

if sys.platform == "win32":  # here, because the commands' own imports may already fail there
    print(f"error: {WINDOWS.message}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps(InputError.of([WINDOWS]).json()))
    raise SystemExit(InputError.exit_code)
