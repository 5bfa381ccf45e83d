import random

import numpy as np
import pytest
import tokenizers
from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Punctuation, Sequence, Split

from llm.data.bulk import encode_in_bulk
from llm.tokenizer import WORD_RULES, WORDS, Tokenizer

SPACES = [chr(code) for code in [*range(0x3001), 0xFEFF] if chr(code).isspace() or code == 0x180E]
PIECES = [
    *" \n" * 9,
    *SPACES,
    "the",
    "It",
    "'s",
    "12",
    "3",
    ".",
    "--",
    "é",
    "\u0301",
    "”",
    "я",
    "語",
]
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("name", [None, *PUBLISHED])
def test_words_that_are_looked_up_give_the_tokenizers_own_ids(name, tokenizer, from_hub):
    tokenizer, dice = Tokenizer.open(from_hub(name)) if name else tokenizer, random.Random(0)
    assert tokenizer.encodes_words_alone
    for _ in range(3):
        texts = ["".join(dice.choices(PIECES, k=dice.randint(0, 60))) for _ in range(1000)]
        ids, lengths = encode_in_bulk(tokenizer, texts)
        found = [part.tolist() for part in np.split(ids, lengths.cumsum()[:-1])]
        assert found == tokenizer.encode_all(texts)


@pytest.mark.parametrize(
    "cutter",
    [
        ByteLevel(add_prefix_space=True),
        ByteLevel(add_prefix_space=False, use_regex=False),
        Sequence([Punctuation("contiguous"), ByteLevel(add_prefix_space=False)]),
        Sequence(
            [ByteLevel(add_prefix_space=False, use_regex=False), Split(Regex(WORDS), "isolated")]
        ),
        None,
    ],
)
def test_any_other_tokenizer_is_given_whole_texts(tokenizer, cutter):
    changed = tokenizers.Tokenizer.from_str(tokenizer.definition)
    changed.pre_tokenizer = cutter
    other, text = Tokenizer(changed.to_str(), tokenizer.settings, None), "a  b\nthe... end"
    assert not other.encodes_words_alone
    assert encode_in_bulk(other, [text])[0].tolist() == other.encode(text)


@pytest.mark.parametrize("rule", [rule for rule in WORD_RULES if len(rule[0]) > 20])
def test_no_usual_rule_joins_what_is_looked_up_apart(rule, tokenizer):
    dice, learner = random.Random(0), tokenizers.Tokenizer.from_str(tokenizer.definition)
    texts = ["".join(dice.choices(PIECES, k=60)) for _ in range(1000)]
    learner.pre_tokenizer = Sequence(
        [Split(Regex(rule[0]), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    # Each whole word becomes a token, so any other cut would show in the ids.
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=10**5, show_progress=False)
    learner.train_from_iterator(texts, trainer)
    trained = Tokenizer(learner.to_str(), tokenizer.settings, None)
    assert trained.encodes_words_alone
    expected = [id for ids in trained.encode_all(texts) for id in ids]
    assert encode_in_bulk(trained, texts)[0].tolist() == expected
