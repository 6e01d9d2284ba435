"""Print the script that completes mqtui's commands, flags and presets in a shell.

bash:  eval "$(mqtui completion bash)"      in ~/.bashrc
zsh:   eval "$(mqtui completion zsh)"       in ~/.zshrc, after compinit
fish:  mqtui completion fish | source       in ~/.config/fish/config.fish
"""

import argparse
import re

from mqtui.cli.console import print_file, print_json
from mqtui.preset.files import bundled_presets, user_presets
from mqtui.runtimes.gpus import CARDS

SHELLS = ("bash", "zsh", "fish")
_PATHS = re.compile("PRESET|SOURCE|FOLDER|FILE|PYTHON|DATA")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=SHELLS)


def execute(arguments: argparse.Namespace) -> int:
    import shtab

    # Names are pasted into the script, so only those that no shell reads as anything else.
    presets = [name for name in bundled_presets() | user_presets() if re.fullmatch(r"\w[\w.-]*", name)]
    cards = [card.name.replace(" ", "-") for card in CARDS]
    for command in arguments.commands.values():
        for action in command._actions:
            metavar = str(action.metavar)
            if action.dest == "gpu":
                action.choices = ["auto", *cards]
            elif "|show|" in metavar:
                action.choices = metavar.split("|")
            elif re.search("PRESET|NAME[|]", metavar):
                action.complete = _names_or_files(presets)
            elif _PATHS.search(metavar):
                action.complete = shtab.FILE
    preamble = f'_mqtui_presets_or_files() {{ compgen -f -W "{" ".join(presets)}" -- "$1"; }}'
    script = shtab.complete(arguments.root, arguments.shell, preamble=preamble * (arguments.shell == "bash"))
    if arguments.json:
        print_json({"shell": arguments.shell, "script": script})
    else:
        print_file(script)
    return 0


def _names_or_files(names: list[str]) -> dict[str, str]:
    words = " ".join(names)
    return {
        "bash": "_mqtui_presets_or_files",
        "zsh": f"{{compadd {words}; _files}}",
        "fish": f"{words} (__fish_complete_path (commandline -ct))",
    }
