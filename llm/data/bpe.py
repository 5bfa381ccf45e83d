"""`raygpt tokenizer`: train a byte-level BPE tokenizer."""

import heapq
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from llm.chat import CONTROL_TOKENS, DEFAULT_TEMPLATE
from llm.console import say
from llm.data.paths import find_files
from llm.data.readers import TextSettings, read_documents
from llm.data.split import lot
from llm.errors import require
from llm.runs import Result, Run
from llm.storage import Location, fingerprint
from llm.tokenizer import WORDS, Tokenizer

END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 256 + 1 + len(CONTROL_TOKENS)
PROBED_TEXTS = 256


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(TextSettings):
    out: str
    """The folder to write."""
    vocab_size: int = 32_768
    """Ids in all: 256 bytes, 7 control tokens, and merges."""
    sample_mb: float = 1000
    """A larger corpus is sampled down to about this much text."""
    compare: str | None = None
    """A tokenizer whose bytes a token to show too. Default: GPT-2's, if it has been downloaded."""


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

    rival, probe = _rival(settings.compare), list[tuple[float, str]]()

    def noting(texts: Iterator[str]) -> Iterator[str]:
        for text in texts:
            heapq.heappush(probe, (lot(passage := text[len(text) // 3 :][:4096]), passage))
            if len(probe) > PROBED_TEXTS:
                heapq.heappop(probe)
            yield text

    tokenizer = new_tokenizer(noting(_sample(files, settings)), settings.vocab_size)
    require(probe, "--data holds no text")
    tokenizer.save(run.out)

    def density(encoder: Tokenizer) -> float:
        texts = [text for _, text in probe]
        return len("".join(texts).encode()) / sum(map(len, encoder.encode_all(texts)))

    result = {"vocab_size": tokenizer.size, "bytes_per_token": density(tokenizer)}
    beside = f"; {settings.compare or 'GPT-2'} has {density(rival):.2f}" if rival else ""
    say(f"tokenizer: {tokenizer.size:,} ids, {density(tokenizer):.2f} bytes a token{beside}")
    return run.finish(result | {"compared_bytes_per_token": rival and density(rival)})


def _rival(name: str | None) -> Tokenizer | None:
    """Nothing is downloaded unasked."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache("openai-community/gpt2", "tokenizer.json")
    name = name or (os.path.dirname(cached) if isinstance(cached, str) else None)
    return Tokenizer.open(name) if name else None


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


def _sample(files: dict[Location, int], settings: TokenizerSettings) -> Iterator[str]:
    """Each file gives its start, in proportion to its size."""
    total, allowance, reading = sum(files.values()) or 1, 0.0, settings.reading()
    for file, size in files.items():
        allowance += settings.sample_mb * 1e6 * size / total
        for document in read_documents(file, settings.text_column, reading):
            if allowance <= 0:
                break
            if document.text.strip():
                yield document.text
                allowance -= len(document.text.encode())
    reading.report()
