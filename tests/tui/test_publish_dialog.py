import re

from support.commands import group, quantize

from mqtui.jobs.publish import PublishRequest
from mqtui.tui.dialogs.publish import PublishDialog


async def test_the_dialog_asks_for_a_token_and_a_name_and_is_private_by_default(
    start, llama, tmp_path, monkeypatch
):
    output, answers = quantize(llama, tmp_path / "my [b] model", group("mlp", "W4A16")), []
    async with start() as user:
        user.app.push_screen(PublishDialog(output), answers.append)
        await user.sees("my [b] model", "my-b-model", "files, once verified", "There is no token")
        assert re.search(r"Public +(yes|no) ", user.text, re.IGNORECASE)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        await user.fill("no/such/name")
        await user.press("enter")
        await user.sees("is not a valid name for a repository")
        assert not answers
        await user.fill("ada/tiny")
        await user.press("enter")
        await user.until(lambda: answers)
    assert (
        answers[0].model_dump() == PublishRequest(folder=output, repo="ada/tiny", public=False).model_dump()
    )
