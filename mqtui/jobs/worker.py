"""The subprocess: one request from stdin, its events to stdout.

The app holds stdin open for as long as it wants the work. So closing it cancels, and a worker never
outlives its app, however that one dies.
"""

import math
import os
import signal
import sys
import threading
import time
from typing import Any

from pydantic import BaseModel

from mqtui.checkpoint.checkpoint import open_checkpoint
from mqtui.errors import MqtuiError
from mqtui.events import Emit
from mqtui.jobs.messages import (
    REQUESTS,
    DevicesRequest,
    Failed,
    Finished,
    MeasureRequest,
    QuantizeRequest,
    Request,
    SmokeRequest,
)
from mqtui.jobs.process import GRACE_S, INTERRUPTED
from mqtui.plan.plan import resolve
from mqtui.preset.model import Smoke
from mqtui.verification.manifest import recorded_source


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    lock = threading.Lock()

    def send(reply: BaseModel) -> None:
        with lock:
            print(reply.model_dump_json(), file=replies, flush=True)

    try:
        request = REQUESTS.validate_json(sys.stdin.buffer.readline())
        threading.Thread(target=_stop_with_the_app, daemon=True).start()
        send(Finished(result=_perform(request, send)))
    except MqtuiError as error:
        send(Failed(message=str(error)))
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _stop_with_the_app() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)
    os._exit(INTERRUPTED)


def _perform(request: Request, emit: Emit) -> dict[str, Any]:
    match request:
        case QuantizeRequest():
            return _quantize(request, emit)
        case SmokeRequest():
            return _smoke(request, emit)
        case MeasureRequest():
            return _measure(request, emit)
        case DevicesRequest():
            return _devices()


def _quantize(request: QuantizeRequest, emit: Emit) -> dict[str, Any]:
    from mqtui.engine.job import Options, run_job

    recipe = request.recipe
    plan = resolve(open_checkpoint(recipe.model, recipe.revision), recipe.preset)
    return run_job(plan, Options(**request.model_dump(exclude={"kind", "recipe"})), emit)


def _smoke(request: SmokeRequest, emit: Emit) -> dict[str, Any]:
    from mqtui.engine.evaluation.smoke import require_loadable, smoke_test
    from mqtui.engine.hardware.devices import choose_hardware

    checkpoint = open_checkpoint(request.model, request.revision)
    original = recorded_source(checkpoint)
    require_loadable(checkpoint, original)
    # Here a person judges the answer, so no KL is a failure.
    settings = Smoke(prompts=(request.prompt,), max_new_tokens=request.max_new_tokens, max_kl=math.inf)
    hardware = choose_hardware(request.device, emit=emit)
    return smoke_test(checkpoint, original, settings, hardware, emit, None, request.trust_remote_code)


def _measure(request: MeasureRequest, emit: Emit) -> dict[str, Any]:
    from mqtui.engine.evaluation.measure import measure

    recipe = request.recipe
    checkpoint = open_checkpoint(recipe.model, recipe.revision)
    trusted = request.trust_remote_code
    return measure(checkpoint, recipe.preset, request.options, emit, trust_remote_code=trusted).model_dump()


def _devices() -> dict[str, str]:
    from mqtui.engine.hardware.devices import describe_devices

    return describe_devices()


if __name__ == "__main__":
    os._exit(main())  # the replies are flushed, and unloading torch would keep the app waiting
