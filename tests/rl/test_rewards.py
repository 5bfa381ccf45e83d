import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers

from llm.data.examples import Encoder
from llm.errors import UserError
from llm.rl import reward_code
from llm.rl.episode import Episode
from llm.rl.rewards import Panel
from llm.rl.settings import GRPOSettings
from llm.rl.stages import grpo
from llm.storage import Location
from tests.helpers import write_records

CODE = """
def nan(prompts, responses, **columns):
    return [float("nan")] * len(prompts)

def few(prompts, responses, **columns):
    return [1]

def raising(prompts, responses, **columns):
    raise RuntimeError("the judge is out")
"""
TEXTS = ["It is 12.", "I loved it, all 7 times", "awful [SEP] film"]


@pytest.fixture
def score(model, monkeypatch):
    monkeypatch.setattr(reward_code, "RETRY_SECONDS", (0, 0))
    prompt = Encoder(model.tokenizer, 64).prompt({"question": "Well?", "answer": "3 + 4\n#### 7"})
    episodes = [Episode(prompt, [9], [0.0], text, "stop") for text in TEXTS]

    def scores(name):
        panel = Panel.open([name], [1], model, datetime.now())
        return panel.load(torch.float32, 512)(episodes, False)[:, 0].tolist()

    return scores


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("{file}:missing", "no function 'missing'"),
        ("{file}", "name the function"),
        ("other.py:few", "no such file"),
        ("{model}", "is no reward model"),
        ("{file}:nan", "NaN or infinite"),
        ("{file}:few", "1 scores for 3 responses"),
        ("{file}:raising", r"rewards\.py:9: RuntimeError: the judge is out"),
        ("http://127.0.0.1/score?key=secret", "^a reward's URL takes no credentials"),
    ],
)
def test_a_bad_reward_is_named(score, model_folder, tmp_path, reward, message):
    (file := tmp_path / "rewards.py").write_text(CODE)
    with pytest.raises(UserError, match=message):
        score(reward.format(file=file, model=model_folder))


def test_the_built_in_checker_compares_final_numbers(score):
    assert score("final-number") == [0, 1, 0]


def test_a_service_gets_the_columns_and_the_key_and_is_asked_again(score, monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.headers["Authorization"], body["question"]))
            self.send_response(200 if asked[1:] else 503)
            self.end_headers()
            self.wfile.write(json.dumps([len(text) for text in body["responses"]]).encode())

    monkeypatch.setenv(reward_code.KEY_VARIABLE, "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert score(f"http://127.0.0.1:{server.server_port}") == list(map(len, TEXTS))
        server.shutdown()
    assert asked == [("Bearer secret", ["Well?"] * 3)] * 2


@pytest.mark.slow
def test_a_classifier_gives_the_log_odds_of_its_pipeline(score, from_hub):
    from_hub(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with pytest.raises(UserError, match=r"name the label .*NEGATIVE"):
        score(name)
    judged = transformers.pipeline("text-classification", name)([*TEXTS[:2], "awful [ SEP ] film"])
    expected = [j["score"] if j["label"] == "POSITIVE" else 1 - j["score"] for j in judged]
    assert torch.tensor(score(f"{name}:POSITIVE")).sigmoid().tolist() == pytest.approx(
        expected, abs=1e-4
    )


def test_a_record_with_no_number_is_refused_before_any_work(model_folder, tmp_path):
    records = [{"prompt": f"Sum {n}", "answer": n} for n in ("1", "yes")]
    data, out = [write_records(tmp_path / "a.jsonl", records)], tmp_path / "out"
    with pytest.raises(UserError, match=r"a\.jsonl:2: --reward final-number needs a number"):
        grpo(GRPOSettings(model=model_folder, data=data, reward=["final-number"], out=str(out)))
    assert not out.exists()


def test_a_damaged_reward_model_is_not_taken_for_a_classifier(scorer, model, tmp_path):
    scorer.save(Location.of(tmp_path))
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="is cut short"):
        Panel.open([str(tmp_path)], [1.0], model, datetime.now())
