"""Shared fixtures. They are built from the standard library's text, on one embedded Ray."""

import json
import os
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch

from llm import cluster

cluster.prepare_environment()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from llm.data.bpe import TokenizerSettings, train_tokenizer  # noqa: E402
from llm.data.prepare import PrepareSettings, prepare  # noqa: E402
from llm.errors import UserError  # noqa: E402
from llm.hub import MODEL_FILES, locate  # noqa: E402
from llm.storage import Location  # noqa: E402
from llm.tokenizer import Tokenizer  # noqa: E402
from tests.helpers import CONFIG, random_model  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shards", "on_workers", "from_hub"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def corpus(home):
    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    path = home / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs[::4]))
    return path


@pytest.fixture(scope="session")
def tokenizer_folder(home, corpus):
    out = str(home / "tokenizer")
    train_tokenizer(TokenizerSettings(data=[str(corpus)], out=out, vocab_size=CONFIG.vocab_size))
    return out


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return Tokenizer.open(tokenizer_folder)


@pytest.fixture(scope="session")
def shards(home, corpus, tokenizer_folder):
    out = str(home / "shards")
    prepare(PrepareSettings(data=[str(corpus)], tokenizer=tokenizer_folder, out=out, clean="none"))
    return out


@pytest.fixture(scope="session")
def model(tokenizer):
    return random_model(CONFIG, tokenizer)


@pytest.fixture(scope="session")
def model_folder(home, model):
    model.save(Location.of(home / "random"))
    return str(home / "random")


@pytest.fixture(scope="session")
def scorer(tokenizer):
    return random_model(replace(CONFIG, scores=True), tokenizer)


@pytest.fixture(scope="session")
def from_hub():
    def fetch(name):
        try:
            return str(locate(name, MODEL_FILES))
        except UserError as error:
            pytest.skip(str(error))

    return fetch
