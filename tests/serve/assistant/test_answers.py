"""Retrieval, search, feedback and the page, against two replicas with two versions."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect

from llm.chat import Renderer
from llm.messages import Conversation
from llm.quoting import ground
from llm.retrieval.passages import NOTHING_FOUND
from llm.train.finetune import DPOSettings, FinetuneSettings, dpo, train_reward
from llm.web import post_json
from serve.assistant.search import _vote
from serve.deltas import Delta
from serve.launch import endpoint
from serve.settings import ServeSettings
from tests.helpers import assistant, client_for, fitting, user

pytestmark = pytest.mark.slow
HTML = "<img src=x onerror='hacked=1'><script>hacked=1</script>"


@pytest.fixture(scope="module")
def url(place):
    settings = ServeSettings(
        model=[str(place / "old"), str(place / "new")],
        index=str(place / "index"),
        reward=f"{place}/code.py:letters",
        feedback=str(place / "feedback"),
        replicas=2,
        port=0,
        precision="fp32",
    )
    with endpoint(settings) as live:
        yield live.url


@pytest.fixture
def ask(url):
    def ask(*messages, **body):
        body = {"model": "old", "messages": messages, "max_tokens": 24, "seed": 1} | body
        return client_for(url).post("chat/completions", body=body, cast_to=object)

    return ask


def share_of_e(text):
    return text.count("e") / (len(text) or 1)


def texts(reply):
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_an_answer_is_drawn_from_passages_that_cannot_forge_a_role(ask, url, tokenizer):
    question = user("cats sleep")
    reply = ask(question)
    (source,) = reply["choices"][0]["message"]["sources"]
    assert (source["source"], source["line"]) == ("cats.md", 1)
    shown = ground([question], [source["text"]])
    assert texts(reply) == texts(ask(*shown, retrieval=False))
    ids = Renderer(tokenizer).prompt(Conversation(shown))
    controls = [t["content"] for id in ids for t in tokenizer.added.values() if t["id"] == id]
    assert controls == ["<|user|>", "<|end|>", "<|assistant|>"]
    assert "\nUser:" not in shown[0]["content"]
    with client_for(url).chat.completions.stream(
        model="old", messages=[question], max_tokens=24, seed=1
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    assert ([streamed.content], streamed.sources) == (texts(reply), [source])


def test_with_nothing_relevant_it_says_so_but_a_follow_up_keeps_its_subject(ask):
    assert texts(ask(user("Who wrote Middlemarch?"), n=2)) == [NOTHING_FOUND] * 2
    earlier = user("boiler needs pressure"), assistant("One bar.")
    assert (
        ask(*earlier, user("Why?"))["choices"][0]["message"]["sources"][0]["source"] == "boiler.md"
    )
    assert texts(ask(*earlier, user("Who wrote Middlemarch?"))) == [NOTHING_FOUND]


def test_truncation_drops_the_fewest_old_turns_and_keeps_the_developer_message(ask):
    developer = {"role": "developer", "content": "Be brief."}
    turns = [m for n in range(30) for m in (user(f"{n} " + "x" * 99), assistant("y" * 99))]
    talk = [*turns, user("And now?")]
    reply = ask(developer, *talk, truncation="auto", retrieval=False)
    dropped = reply["choices"][0]["message"]["dropped_messages"]
    same = ask(developer, *talk[dropped:], retrieval=False)
    assert (texts(reply), reply["usage"]["prompt_tokens"]) == (
        texts(same),
        same["usage"]["prompt_tokens"],
    )
    with pytest.raises(openai.BadRequestError, match="exceed the context"):
        ask(developer, *talk[dropped - 2 :], retrieval=False)


def test_best_of_gives_the_best_of_the_same_samples_and_counts_them_all(ask):
    every = ask(user("Hello"), n=8, retrieval=False)
    best = ask(user("Hello"), search={"method": "best_of", "n": 8}, retrieval=False)
    assert texts(best) == [max(texts(every), key=share_of_e)]
    assert best["choices"][0]["message"]["score"] == share_of_e(texts(best)[0])
    assert best["usage"]["total_tokens"] == every["usage"]["total_tokens"]


def test_a_vote_gives_the_commonest_answer(ask):
    options = fitting({"enum": [1, 2, 3]}) | {"retrieval": False}
    every = texts(ask(user("Pick"), n=15, **options))
    voted = ask(user("Pick"), search={"method": "vote", "n": 15}, **options)
    assert texts(voted) == [max(every, key=every.count)]
    assert voted["choices"][0]["message"]["score"] == max(map(every.count, every)) / 15 < 1


def test_a_tree_beats_best_of_and_reuses_its_prefixes(ask, tokenizer):
    lines = {"logit_bias": {tokenizer.encode("\n")[0]: 4, tokenizer.added["<|end|>"]["id"]: -100}}
    options = lines | {"max_tokens": 96, "retrieval": False}
    tree, again, best = (
        ask(user("Hello " * 9), search={"method": m}, **options)
        for m in ("tree", "tree", "best_of")
    )
    assert texts(tree) == texts(again)
    assert (
        tree["choices"][0]["message"]["score"]
        == share_of_e(texts(tree)[0])
        > share_of_e(texts(best)[0])
    )
    assert (
        tree["usage"]["prompt_tokens_details"]["cached_tokens"]
        > 0.7 * tree["usage"]["prompt_tokens"]
    )


def test_citations_and_fences_do_not_vote():
    written = ["It is 7 [1].", "So:\n```\n42\n```", "It is 42. [1][2]"]
    share, best = _vote([Delta(0, text, finish="stop") for text in written], exact=False)
    assert (share, best.text) == (2 / 3, written[1])


@pytest.mark.parametrize("method", ["vote", "best_of", "tree"])
def test_a_search_refuses_a_prompt_that_is_too_long(ask, method):
    with pytest.raises(openai.BadRequestError, match="exceed the context"):
        ask(user("7" * 3000), search={"method": method}, retrieval=False, max_tokens=None)


def test_two_replicas_store_every_ranking_once(url, place):
    def rank(n):
        answers = [{"content": v, "version": v, "rank": r} for v, r in (("a", n % 4), ("b", 2))]
        body = {"messages": [user(f"Question {n}")], "answers": answers}
        return post_json(f"{url}/v1/feedback", body, None)["stored"]

    with ThreadPoolExecutor(16) as people:
        names = list(people.map(rank, [*range(100), *range(100)]))
    assert len(set(names)) == 100
    pair = client_for(url).get("feedback", cast_to=object)["pairs"][0]
    assert (pair["version"], pair["rankings"], pair["win_rate"]) == ("a", 100, 0.625)
    assert pair["win_rate_interval"] == pytest.approx([0.527, 0.714], abs=1e-3)
    for name in set(names):
        (place / "feedback" / f"{name}.jsonl").unlink()


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://site.test"}, {"Origin": "http://site.test", "Host": "site.test"}]
)
def test_another_sites_page_is_refused(url, headers):
    with pytest.raises(openai.PermissionDeniedError):
        client_for(url).models.list(extra_headers=headers)


def say(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible(timeout=60_000)


def visit(page, url, **options):
    page.goto(url)
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Model", exact=False).first).to_contain_text("old")
    for name, value in options.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Done").click()
    page.get_by_label("Message", exact=True).focus()


def test_people_talk_and_rank_and_training_reads_what_they_stored(page, url, place, tmp_path):
    visit(page, url, max_tokens=12, count=3, developer="Be brief.")
    say(page, "boiler pressure")
    page.get_by_label("Compare answers").check()
    for question in ("cats sleep", "boiler needs"):
        page.get_by_label("Message", exact=True).focus()
        say(page, question)
        expect(page.locator(".card")).to_have_count(3)
        assert "@" not in " ".join(page.locator(".card > .quiet").all_inner_texts())
        for name, place_ in zip("ABC", ("2nd", "1st", "2nd"), strict=True):
            page.get_by_role("group", name=f"Rank of answer {name}").get_by_label(place_).check()
        page.keyboard.press("Enter")
        expect(page.locator(".card").nth(1)).to_contain_text("1st, by ")
    page.reload()
    expect(page.locator(".question")).to_have_count(3)
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("#win-rates")).to_contain_text("from 2")

    records = [json.loads(file.read_text()) for file in (place / "feedback").glob("*.jsonl")]
    first, second = sorted(records, key=lambda record: len(record["messages"]))
    assert first["ranks"] == [1, 0, 1]
    assert {version[:3] for version in first["versions"]} == {"old", "new"}
    assert "Cats sleep by day" in first["messages"][-1]["content"]
    assert second["messages"][-2]["content"] == first["responses"][1]
    stored = [str(place / "feedback")]
    common = {
        "data": stored,
        "eval_data": stored,
        "model": str(place / "old"),
        "steps": 4,
        "lr": 1e-3,
    }
    for stage, kind in ((train_reward, FinetuneSettings), (dpo, DPOSettings)):
        result = stage(kind(**common, batch_size=2, out=str(tmp_path / kind.__name__)))
        assert result["held_out"]["after"] > result["held_out"]["before"]


def test_html_in_a_message_a_document_or_an_answer_stays_text(page, url):
    def force(route):
        route.continue_(post_data=route.request.post_data_json | fitting({"const": HTML}))

    page.route("**/chat/completions", force)
    visit(page, url)
    say(page, f"boiler needs a pressure of one bar {HTML}")
    page.locator(".source summary").click()
    for part in (".question", ".answer > p", ".source p"):
        expect(page.locator(part).first).to_contain_text("<img src=x onerror='hacked=1'>")
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("#chat-list")).to_contain_text(HTML)
    assert page.locator("body img, body script").count() == 0


def test_markdown(page, url):
    page.goto(url)
    script = """async (text) => {
        const box = document.createElement("div");
        box.append(...(await import("./page/markdown.js")).markdown(text));
        return box.innerHTML;
    }"""
    expected = {
        "**a** *b* `<c>`": "<p><strong>a</strong> <em>b</em> <code>&lt;c&gt;</code></p>",
        "snake_case_name 2 * 3 * 4": "<p>snake_case_name 2 * 3 * 4</p>",
        "# a\n```py\n*b*": '<h3>a</h3><pre tabindex="0"><code>*b*</code></pre>',
        "2. a\n   - b\n\n3. c": '<ol start="2"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
        "<li><p>c</p></li></ol>",
        "| a |\n|---|\n| b |": "<table><tr><th>a</th></tr><tr><td>b</td></tr></table>",
        "[a](javascript:hacked=1)": "<p>[a](javascript:hacked=1)</p>",
    }
    assert {text: page.evaluate(script, text) for text in expected} == expected
    assert "<img" not in page.evaluate(script, "![a](http://site.test/b.png)" + "\n" + ">" * 9999)


def test_stop_regenerate_and_forgetting_on_a_phone(page, url):
    page.set_viewport_size({"width": 360, "height": 640})
    held = []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    visit(page, url, max_tokens=12)
    page.keyboard.type("cats sleep\n")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".answer")).to_have_text("Stopped.")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".source")).to_have_count(1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    before = page.locator(".answer").inner_text()
    page.get_by_role("button", name="Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("Failed to fetch")
    assert page.locator(".answer").inner_text() == before
    for _ in range(3):
        say(page, "cats sleep " + "¤" * 350)  # Two tokens each, in any vocabulary this small.
    expect(page.locator(".cut")).to_contain_text("no longer fit")
    assert 0 < page.locator(".gone").count() < 4
    assert page.evaluate("[document.body, talk].every((e) => e.scrollWidth <= innerWidth)")
