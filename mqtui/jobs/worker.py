"""The subprocess: one request and then any messages from stdin, its events to stdout.

The supervisor holds stdin open for as long as it wants the work. Closing it cancels the job, so a worker
never outlives its supervisor, however that process dies.
"""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable

from pydantic import BaseModel

from mqtui.errors import MqtuiError
from mqtui.events import Message
from mqtui.jobs.process import GRACE_S, INTERRUPTED
from mqtui.jobs.record import json_line
from mqtui.jobs.wire import REQUESTS, Failed, Finished


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    lines = os.fdopen(os.dup(0), "rb")  # Python aborts at exit if a thread is reading `sys.stdin`
    lock = threading.Lock()

    def send(reply: BaseModel) -> None:
        with lock:
            print(json_line(reply), end="", file=replies, flush=True)

    try:
        request = REQUESTS.validate_python(json.loads(lines.readline()))
        threading.Thread(target=_heed_the_supervisor, args=(lines, request.tell), daemon=True).start()
        send(Finished(result=request.run_unrecorded(send).model_dump()))
    except MqtuiError as error:
        send(Failed.of(error))
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _heed_the_supervisor(lines: Iterable[bytes], tell: Callable[[Message], None]) -> None:
    for line in lines:
        if line.endswith(b"\n"):  # a dying supervisor's last line may be cut short
            tell(Message.model_validate(json.loads(line)))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)
    os._exit(INTERRUPTED)


if __name__ == "__main__":
    os._exit(main())  # the replies are flushed, and unloading torch would keep the next job waiting
