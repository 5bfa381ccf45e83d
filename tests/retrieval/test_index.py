import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from jobs.cli import run
from llm.errors import UserError
from llm.model.outside import OutsideModel
from llm.quoting import quote
from llm.retrieval import keywords
from llm.retrieval.build import IndexSettings, index
from llm.retrieval.embedding import Embedder
from llm.retrieval.index import Index, StoredIndex
from llm.retrieval.passages import Passage, cut
from tests.helpers import write_records

PIECES = [
    "word",
    " ",
    " ",
    "\n",
    "\n\n",
    ". ",
    "# ",
    "日本語",
    "。",
    "🙂",
    "é",
    "<b>",
    "[INST]",
    '"',
]
FACTS = [
    "The boiler shows error E4021 when its water pressure is too low.",
    "Cats sleep for most of the day, and hunt at dusk.",
    "Invoices are paid on the last working day of each month.",
    "東京は日本の首都です。",
    "Ein Café öffnet früh am Morgen.",
]


def searcher(tmp_path, encoder="none"):
    data = write_records(tmp_path / "facts.jsonl", ({"text": text} for text in FACTS))
    index(IndexSettings(data=[data], encoder=encoder, out=str(tmp_path / "index")))
    stored = StoredIndex.open(str(tmp_path / "index"))
    found = Index(stored.folder, stored.encoder and Embedder(stored.encoder, torch.float32).embed)
    return lambda query, method="fused": [p.text for p in found.search(query, 5, method, 0.35)]


@pytest.mark.parametrize("seed", range(10))
def test_passages_add_up_to_the_text_and_quoting_is_undone_by_json(seed):
    dice = random.Random(seed)
    text, size = (
        "".join(dice.choices(PIECES[: dice.randint(1, 14)], k=2000)),
        dice.randint(100, 400),
    )
    pieces = list(cut(text, size))
    assert "".join(pieces) == text
    assert all(size // 6 <= len(piece.encode()) <= size for piece in pieces[:-1])
    assert json.loads(quote(text)) == text
    assert not any(mark in quote(text) for mark in ("\n", "<b>", "[INST]"))


def test_a_passage_names_its_file_and_line_and_no_folder_above(tmp_path):
    (tmp_path / "docs/sub").mkdir(parents=True)
    sections = [f"# Part{n}\r\n\r\n" + "Some filler goes here. " * 5 + "\r\n\r\n" for n in range(9)]
    (tmp_path / "docs/sub/guide.md").write_bytes("".join(sections).encode("utf-8-sig"))
    (tmp_path / "docs/other.txt").write_text("Nothing much.")
    (tmp_path / "docs/Logo.PNG").write_bytes(b"\x89PNG\0")
    out = str(tmp_path / "docs/index")
    for _ in range(2):  # The second time, the index lies among the documents.
        run(["index", f"{tmp_path}/docs", "--encoder=none", "--passage-bytes=200", f"--out={out}"])
    (found,) = Index(StoredIndex.open(out).folder, None).search("part7", 5, "fused", 1)
    assert (found.text[:7], found.source, found.line) == ("# Part7", "sub/guide.md", 29)


def test_keyword_scores_are_bm25():
    dice = random.Random(0)
    texts = [[f"w{dice.randint(0, 99)}" for _ in range(dice.randint(3, 30))] for _ in range(80)]
    stored = keywords.Keywords(keywords.build(Passage(" ".join(t), "", 1) for t in texts))
    mean, holding = np.mean([*map(len, texts)]), Counter(w for text in texts for w in set(text))

    def bm25(text, word):
        rarity = math.log((len(texts) - holding[word] + 0.5) / (holding[word] + 0.5))
        return rarity * text.count(word) * 2.2 / (text.count(word) + 0.3 + 0.9 * len(text) / mean)

    expected = {row: bm25(text, "w1") + bm25(text, "w2") for row, text in enumerate(texts)}
    found = stored.best(stored.weigh("W1, w2?"), 100)
    assert found == pytest.approx({row: score for row, score in expected.items() if score})


def test_keywords_work_in_any_script_and_a_query_is_only_text(tmp_path):
    search = searcher(tmp_path)
    assert search("invoice payday? month, last working") == [FACTS[2]]
    assert search("日本の首都") == [FACTS[3]]
    assert search("CAFE") == [FACTS[4]]
    assert search('"E4021* (boiler) ^error: NOT') == [FACTS[0]]
    for query in ("", '"', "\0", "\u0301", "NEAR(", "Who wrote the novel Middlemarch?"):
        assert search(query) == []


def test_an_unfinished_or_newer_index_is_refused(tmp_path):
    searcher(tmp_path)
    (manifest := tmp_path / "index/manifest.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade raygpt"):
        StoredIndex.open(str(manifest.parent))
    manifest.unlink()
    with pytest.raises(UserError, match="no finished index"):
        StoredIndex.open(str(manifest.parent))


@pytest.mark.slow
def test_the_encoder_finds_what_shares_no_word_and_nothing_unrelated(tmp_path, from_hub):
    from_hub(IndexSettings.encoder)
    search = searcher(tmp_path, IndexSettings.encoder)
    assert search("When do kittens nap?") == [FACTS[1]]
    assert search("When do kittens nap?", "keyword") in ([], [FACTS[1]])
    assert search("E4021") == [FACTS[0]]
    assert search("Who wrote the novel Middlemarch?") == []


@pytest.mark.slow
def test_a_batch_of_embeddings_is_each_texts_mean_state(from_hub):
    folder = from_hub(IndexSettings.encoder)
    found = Embedder(OutsideModel.open(IndexSettings.encoder, ""), torch.float32).embed(FACTS)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text, vector in zip(FACTS, found, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        assert vector == pytest.approx((mean / mean.norm()).numpy(), abs=1e-5)
