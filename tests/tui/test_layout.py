"""The screens and dialogs show all that they have at 80×24, and lists use a large terminal.

The tests that run real jobs check the screens of those jobs in the same way, with `sees_whole`.
"""

from support import twins
from support.commands import group, quantize, write_preset
from textual.widgets import OptionList

from mqtui.atomic import write_cache
from mqtui.locations import cache_folder
from mqtui.plan.destination import work_path


def leave_things_to_clean(tmp_path):
    write_cache(cache_folder() / "fit" / ("a" * 64), b"1234")
    work_path(tmp_path / "half").mkdir()
    (work_path(tmp_path / "half") / "fingerprint").write_text("1234")


TOUR = [
    ("", "To start"),
    ("p", "Save memory"),
    ("escape s", "Max KL"),
    ("escape a", "modules: "),
    ("down down down right", "Signed scales"),
    ("enter 3", "up_proj"),
    ("4", "Role"),
    ("5", "Minimum GPU"),
    ("6", "version = "),
    ("ctrl+s", "Its file"),
    ("escape question_mark", "Help"),
    ("escape 7", "Done in"),
    ("l", "copy"),
    ("escape P", "once verified"),
    ("escape C", "Candidates"),
    ("escape ctrl+l", "Quality"),
    ("escape ctrl+o", "Unsaved edits"),
    ("right enter", "Recent"),
]


async def test_nothing_is_clipped(start, llama, tmp_path):
    quantize(llama, tmp_path / "result", group("linear", "W4A16"))
    async with start(llama) as user:
        for keys, text in TOUR:
            await user.press(keys)
            await user.sees_whole(text)


async def test_the_dialogs_hold_a_large_model_that_does_not_fit(start, tmp_path, no_device_search):
    source = twins.write_decoder(tmp_path / "Llama-70B", twins.LLAMA_70B | {"num_hidden_layers": 8})
    preset = write_preset(
        tmp_path / "p.toml",
        group("linear", format="int4", method="auto"),
        model=str(source),
        serve={"gpu": "4GB", "context": 8192},
    )
    async with start(preset) as user:
        for key, text in (
            ("w", "Longest context"),
            ("p", "short"),
            ("e", "modules: "),
            ("r", "Free disk"),
            ("f", "Nothing fits"),
        ):
            await user.press(key)
            await user.sees_whole(text)
            await user.press("escape")


async def test_each_button_that_frees_the_disk_shows_its_whole_label(start, tmp_path):
    leave_things_to_clean(tmp_path)
    async with start() as user:
        await user.press("ctrl+l X")
        await user.sees_whole("Delete which?")
        buttons = next(line for line in user.text.splitlines() if "None" in line)
        assert buttons.replace("│", " ").split() == ["None", "Caches", "Unfinished", "All"]


async def test_a_notification_covers_no_dialog(start, llama):
    async with start(llama, notifications=True) as user:
        await user.press("s")
        user.app.notify("A job has ended, and this says so at some length.")
        await user.sees("says so at some length", "Runtimes", "Max KL", "esc cancel")
        assert not user.app.screen.query_one("Toast").region.overlaps(
            user.app.screen.query_one(".dialog").region
        )


async def test_the_footer_has_every_main_key_and_a_click_presses_one(start, llama):
    async with start(llama) as user:
        footer = user.text.splitlines()[-2:]
        keys = "Run Target Presets Fit Add Edit Exclude Settings Chat Compare Publish Save Library Help Quit"
        assert set(keys.split()) <= set(" ".join(footer).split())
        await user.pilot.click(offset=(footer[0].index("Presets"), 22))
        await user.sees("Type to filter")


async def test_the_preset_list_uses_a_large_terminal(start, llama):
    async with start(llama, size=(160, 48)) as user:
        await user.press("p")
        listing = user.app.screen.query_one(OptionList)
        assert listing.size.width > 130 and listing.size.height > 30
