"""Other libraries' messages can hold a token, a password or a signed URL. Histories and reports must not."""

import os
import re
from typing import Any

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SECRETS = re.compile(
    r"\bhf_\w*[A-Za-z0-9]{20,}[\w.-]*|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=[\w/]\?)[\w-]+=[^\s'\"]+"
)


def without_secrets(text: str) -> str:
    for token in filter(None, (os.environ.get(variable, "").strip() for variable in _TOKEN_VARIABLES)):
        text = text.replace(token, "[hidden]")
    return _SECRETS.sub("[hidden]", text)


def redacted(content: Any) -> Any:
    """Every text in a JSON value, without its secrets."""
    if isinstance(content, dict):
        return {key: redacted(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(redacted, content))
    return without_secrets(content) if isinstance(content, str) else content
