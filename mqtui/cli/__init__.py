"""The command line: one file a command."""

import json
import sys

from mqtui.errors import WINDOWS, InputError

if sys.platform == "win32":  # here, because the commands' own imports may already fail there
    print(f"error: {WINDOWS.message}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps(InputError.of([WINDOWS]).json()))
    raise SystemExit(InputError.exit_code)
