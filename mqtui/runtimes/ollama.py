"""A Modelfile, by which Ollama imports a GGUF file.

Ollama does not run the Jinja chat template in the file, and chats without one unless it recognises it. So the
template is rendered on marked messages, and the text between the marks becomes a template in Go's syntax.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

MODELFILE = "Modelfile"

_MARK = "MQTUIMARK"
_DATE = "MQTUIDATE"
_NO_TEMPLATE = "# The chat template could not be put in Ollama's syntax. Add a TEMPLATE if chats do not end."


class _Turns(NamedTuple):
    """The text around the messages of a chat."""

    opening: str
    """It comes before the first question if there is no system message, and may hold a default one."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    ending: str
    """It follows the last question."""


def modelfile(file: str, keys: Mapping[str, Any], context: int) -> str:
    """`keys` are the metadata of the GGUF file, which lies beside it."""
    lines = [f"FROM ./{file}", f"PARAMETER num_ctx {context}"]
    if template := keys.get("tokenizer.chat_template"):
        if turns := _turns(template, keys):
            ends = re.findall(r"^\s*(<[^\s<>\"]+>)", turns.after_answer)
            lines += [*(f'PARAMETER stop "{end}"' for end in ends), f'TEMPLATE """{_go_template(turns)}"""']
        else:
            lines.append(_NO_TEMPLATE)
    return "\n".join(lines) + "\n"


def _turns(template: str, keys: Mapping[str, Any]) -> _Turns | None:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise TemplateError(message)

    tokens = keys["tokenizer.ggml.tokens"]
    names = {f"{own}_token": tokens[keys[f"tokenizer.ggml.{own}_token_id"]] for own in ("bos", "eos")}
    added = names["bos_token"] if keys.get("tokenizer.ggml.add_bos_token") else ""  # Ollama adds it too
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= names | {"raise_exception": refuse, "strftime_now": lambda _: _DATE}
    # transformers' own tag, which only marks the answers.
    template = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template)

    def around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _MARK} for role in roles]
        try:
            text = environment.from_string(template).render(messages=messages, add_generation_prompt=True)
        except Exception:  # a template is a program, and can raise anything
            return []
        parts = text.removeprefix(added).split(_MARK)
        return parts if len(parts) == len(roles) + 1 else []

    if not (chat := around("user", "assistant", "user")):
        return None
    # Where a model has no system role, that text goes at the start of the first question.
    system = around("system", "user") or [chat[0], "\n\n"]
    return _Turns(chat[0], *system[:2], *chat[1:])


def _go_template(turns: _Turns) -> str:
    """Each text is a quoted string, so that nothing in it is taken for syntax."""

    def quoted(text: str) -> str:
        parts = ("{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in text.split(_DATE))
        return "{{ currentDate }}".join(parts)

    own = _Turns(*map(quoted, turns))
    return "\n".join(
        [
            "{{- if .System }}" + own.before_system + "{{ .System }}" + own.after_system,
            "{{- else }}" + own.opening + "{{ end }}",
            "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            "{{- if $last }}" + own.ending + "{{ else }}" + own.before_answer + "{{ end }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}',
            "{{- if not $last }}" + own.after_answer + "{{ end }}",
            "{{- end }}{{ end }}",
        ]
    )
