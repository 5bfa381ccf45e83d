"""`raygpt tokenizer`: train a byte-level BPE tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from llm.chat import CONTROL_TOKENS, DEFAULT_TEMPLATE
from llm.console import say
from llm.data.readers import find_files, read_documents
from llm.errors import require
from llm.runs import Result, Run
from llm.storage import Location, fingerprint
from llm.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 256 + 1 + len(CONTROL_TOKENS)
# Words keep one leading space or mark, digits come singly, and line ends stay with punctuation.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    data: list[str]
    """Text files, files of records, or folders of either."""
    out: str
    """The folder to write."""
    vocab_size: int = 32_768
    """Ids in all: 256 bytes, 7 control tokens, and merges."""
    text_column: str = "text"
    """The field of a record that holds its text."""
    sample_mb: float = 1000
    """A larger corpus is sampled down to about this much text."""


def train_tokenizer(settings: TokenizerSettings) -> Result:
    """Train a byte-level BPE tokenizer, with control tokens for chat."""
    require(
        settings.vocab_size >= SMALLEST_VOCABULARY,
        f"--vocab-size must be at least {SMALLEST_VOCABULARY}: the bytes and the control tokens",
    )
    files = find_files(settings.data)
    run = Run.open("tokenizer", settings, {"data": fingerprint(files)})
    if run.result:
        return run.result

    texts = _sample(files, settings.text_column, int(settings.sample_mb * 1e6))
    require(texts, "--data holds no text")
    tokenizer = new_tokenizer(texts, settings.vocab_size)
    tokenizer.save(run.out)

    probe = [text[:4096] for text in texts[:: len(texts) // 256 + 1]]
    density = len("".join(probe).encode()) / sum(map(len, tokenizer.encode_all(probe)))
    say(f"tokenizer: {tokenizer.size:,} ids, {density:.2f} bytes a token")
    return run.finish({"vocab_size": tokenizer.size, "bytes_per_token": density})


def new_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT, *CONTROL_TOKENS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    names = {"eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    return Tokenizer(tokenizer.to_str(), names, DEFAULT_TEMPLATE)


def _sample(files: dict[Location, int], text_column: str, limit: int) -> list[str]:
    """Up to `limit` characters, to which each file gives its start, in proportion to its size."""
    texts: list[str] = []
    total, allowance = sum(files.values()) or 1, 0.0
    for file, size in files.items():
        allowance += limit * size / total
        for text in read_documents(file, text_column):
            if allowance <= 0:
                break
            if text.strip():
                texts.append(text)
                allowance -= len(text)
    return texts
