"""How many random inputs each fuzz test tries. `.ci/run` asks for more, from the same seeds."""

import os

ROUNDS = int(os.environ.get("MQTUI_FUZZ_ROUNDS", "30"))
