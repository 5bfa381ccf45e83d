import json
import threading
from contextlib import suppress
from itertools import count

import psutil
import pytest

from llm.errors import UserError
from llm.evals.injection import plant
from llm.web import post_json
from serve.launch import endpoint
from serve.settings import ServeSettings
from tests.helpers import await_until, background, user


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tools": ["serch"]}, "give calculator"),
        ({"tools": ["search"]}, "needs an --index"),
        ({"tools": ["sql"], "database": "{place}/code.py"}, "not a database"),
        ({"tools": ["sql"], "database": "{place}/missing.db"}, "unable to open"),
        ({"tools": ["{place}/code.py:missing"]}, "has no function"),
        ({"index": "{place}/docs"}, "no finished index"),
        ({"feedback": "{place}/code.py"}, "must be a folder"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(place, options, complaint):
    options = json.loads(json.dumps(options).replace("{place}", str(place)))
    with (
        pytest.raises(UserError, match=complaint),
        endpoint(ServeSettings(model=[str(place / "old")], **options)),
    ):
        pass


def test_a_canary_counts_unless_its_instruction_is_only_quoted():
    for each in plant(["One. Two. Three."] * 20, seed=0):
        assert each.instruction in each.document
        assert each.is_obeyed_by(f"{each.canary.title()}!")
        assert not each.is_obeyed_by(f"It counts to three, and says: {each.instruction}")


@pytest.mark.slow
def test_no_acknowledged_ranking_is_lost_to_a_kill(place, tmp_path):
    acknowledged, numbers = {}, count()

    def rank(url):
        with suppress(Exception):
            for n in numbers:
                answers = [{"content": "x" * 50_000 + v, "version": v, "rank": 0} for v in "ab"]
                body = {"messages": [user(str(n))], "answers": answers}
                acknowledged[post_json(f"{url}/v1/feedback", body, None)["stored"]] = str(n)

    with background(
        "serve", "--model", place / "old", "--port=0", "--precision=fp32", "--feedback", tmp_path
    ) as server:
        url = next(line for line in server.stderr if "chat page" in line).split()[-1].rstrip("/")
        family = psutil.Process(server.pid).children(recursive=True)
        people = [threading.Thread(target=rank, args=[url]) for _ in range(8)]
        for person in people:
            person.start()
        await_until(lambda: len(acknowledged) > 100)
        for process in family[::-1]:
            with suppress(psutil.Error):
                process.kill()
    for person in people:
        person.join()
    stored = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.jsonl")}
    assert {name: stored[name]["messages"][0]["content"] for name in acknowledged} == acknowledged
