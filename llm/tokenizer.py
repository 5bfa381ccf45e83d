"""Text to ids and back. The spelling of a control token in users' text stays text."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from llm.errors import UserError, require
from llm.hub import TOKENIZER_FILES, locate
from llm.storage import Location

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# No text can hold these digits, so they tell our markup from anything that a user wrote.
SECRET = str(10**30 + secrets.randbelow(10**30))
HIDDEN = re.compile(rf"{SECRET}0(\d{{7}})")
# The usual rules for cutting text into words, by the names that llama.cpp has for them.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}%s"
    r"| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Ours. Words keep one leading space or mark, digits come singly, and line ends go with punctuation.
WORDS = _WORDS % (r"[\p{L}\p{M}]", "", r"\p{L}\p{M}")
WORD_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % (r"\p{L}", "{1,3}", r"\p{L}"),): "llama-bpe",
    (_WORDS % (r"\p{L}", "", r"\p{L}"),): "qwen2",
    (WORDS,): "qwen35",
}


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # tokenizer.json
    settings: dict[str, Any]  # tokenizer_config.json
    chat_template: str | None

    @staticmethod
    def open(name: str) -> Tokenizer:
        return Tokenizer.load(locate(name, TOKENIZER_FILES))

    @staticmethod
    def load(folder: Location) -> Tokenizer:
        def optional(name: str) -> dict[str, Any]:
            return dict((folder / name).read_json()) if (folder / name).is_file() else {}

        require((folder / "tokenizer.json").is_file(), f"{folder} has no tokenizer.json")
        definition = (folder / "tokenizer.json").read()
        try:
            spell = tokenizers.Tokenizer.from_buffer(definition).id_to_token
        except ValueError as error:
            raise UserError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        model = optional("config.json")
        for name in NAMED_TOKENS:
            token, id = settings.get(name), model.get(f"{name}_id")
            if isinstance(token, dict):
                settings[name] = token["content"]
            elif name not in settings and isinstance(id, int) and id >= 0:  # As in GPT-2's folder.
                settings[name] = spell(id)
        require(settings.get("eos_token"), f"{folder / 'tokenizer_config.json'} has no eos_token")

        template = settings.pop("chat_template", None)
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if (folder / "chat_template.jinja").is_file():
            template = (folder / "chat_template.jinja").read().decode()
        return Tokenizer(definition.decode(), settings, template)

    def save(self, folder: Location) -> None:
        # Under a model's own class name, transformers 5 replaces parts of tokenizer.json.
        settings = self.settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        if self.chat_template is not None:  # transformers 4 reads the first, and 5 the second.
            settings["chat_template"] = self.chat_template
            (folder / "chat_template.jinja").write(self.chat_template.encode())
        (folder / "tokenizer_config.json").write_json(settings)
        (folder / "tokenizer.json").write(self.definition.encode())

    def with_control_tokens(self, spellings: Iterable[str]) -> Tokenizer:
        grown = tokenizers.Tokenizer.from_str(self.definition)
        grown.add_special_tokens([token for token in spellings if token not in self.added])
        return Tokenizer(grown.to_str(), self.settings, self.chat_template)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            encoding.ids for encoding in self._literal.encode_batch_fast(list(texts), False, False)
        ]

    def encode_prompt(self, text: str) -> list[int]:
        """Plain text as the start of a document."""
        return self.prefix + self.encode(text) or [self.start_id]

    def hide(self, text: str, special_only: bool = False) -> str:
        """Disguise added tokens' spellings, so that `encode_markup` reads them as text."""

        def disguise(match: re.Match[str]) -> str:
            token = self.added[match[0]]
            return (
                match[0] if special_only and not token["special"] else f"{SECRET}0{token['id']:07}"
            )

        return self.spellings.sub(disguise, text)

    def encode_markup(self, text: str) -> list[int]:
        """Encode a template's output, in which added tokens count unless they were hidden."""
        marked = self.spellings.sub(lambda match: self._alias(match[0]), text)
        revealed = HIDDEN.sub(lambda match: self._standard.id_to_token(int(match[1])), marked)
        return [self._real_ids.get(id, id) for id in self.encode(revealed)]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return str(self._standard.decode(list(ids), skip_special_tokens=not keep_special))

    def decode_all(self, rows: list[list[int]]) -> list[str]:
        return list(self._standard.decode_batch(rows))

    def stream(self, prompt: Sequence[int]) -> TextStream:
        return TextStream(self._standard, prompt)

    @cached_property
    def size(self) -> int:
        return int(max(self._standard.get_vocab().values())) + 1

    @cached_property
    def longest_token(self) -> int:
        """In characters. It bounds how much text so many tokens can hold."""
        return max(map(len, self._standard.get_vocab()))

    @cached_property
    def eos_id(self) -> int:
        return int(self._standard.token_to_id(self.settings["eos_token"]))

    @cached_property
    def prefix(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS, or nothing."""
        encoding = self._standard.encode("a")
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    @property
    def start_id(self) -> int:
        """The input from which a document's first token is predicted."""
        return self.prefix[0] if self.prefix else self.eos_id

    @cached_property
    def added(self) -> dict[str, dict[str, Any]]:
        return {token["content"]: token for token in self._parts["added_tokens"]}

    @cached_property
    def spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self.added, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give plain text the same ids."""
        parts = [self._parts[name] for name in ("normalizer", "pre_tokenizer", "model")]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def word_rule(self) -> str | None:
        """Its name, if it is a usual one."""
        steps = [step for step in self._cutting_steps if step.get("use_regex", True)]
        rule = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
        keeps = {(step.get("behavior", "Isolated"), step.get("invert", False)) for step in steps}
        return WORD_RULES.get(rule) if keeps <= {("Isolated", False), ("Removed", True)} else None

    @cached_property
    def encodes_words_alone(self) -> bool:
        """Whether a word's ids are the same wherever it stands."""
        kinds, last = [step.get("type") for step in self._cutting_steps], self._cutting_steps[-1]
        return bool(
            self.word_rule
            and "ByteLevel" not in kinds[:-1]
            and not last.get("add_prefix_space")
            and self._parts["normalizer"] in (None, {"type": "NFC"})
            and not self._parts["model"].get("dropout")
        )

    @property
    def _cutting_steps(self) -> list[dict[str, Any]]:
        first = self._parts["pre_tokenizer"] or {}
        return first.get("pretokenizers") or [first]

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.definition, json.dumps(self.settings), self.chat_template)

    @cached_property
    def _standard(self) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return dict(json.loads(self._standard.to_str()))

    @cached_property
    def _literal(self) -> Any:
        """The same tokenizer, but its added tokens answer only to secret aliases.

        Markup is thus encoded in one call, and spaces around tokens behave as in transformers.
        """
        literal = tokenizers.Tokenizer.from_str(json.dumps(self._parts | {"added_tokens": []}))
        flags = ("lstrip", "rstrip", "normalized")
        literal.add_tokens(
            [
                tokenizers.AddedToken(self._alias(name), **{flag: token[flag] for flag in flags})
                for name, token in self.added.items()
            ]
        )
        return literal

    @cached_property
    def _real_ids(self) -> dict[int, int]:
        alias_id = self._literal.token_to_id
        return {alias_id(self._alias(name)): token["id"] for name, token in self.added.items()}

    def _alias(self, spelling: str) -> str:
        return f"{SECRET}1{self.added[spelling]['id']:07}"


@lru_cache(4)
def _revive(definition: str, settings: str, chat_template: str | None) -> Tokenizer:
    """Each task is sent the tokenizer again, and building it takes up to a second."""
    return Tokenizer(definition, json.loads(settings), chat_template)


class TextStream:
    """Decodes a token at a time, and holds back a character until all its bytes have come."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        # A decoder treats the start of a text specially, so new ids are decoded after old ones.
        context = list(prompt[-4:])
        self._context = [] if self._decode(context).endswith("\ufffd") else context
        self._pending: list[int] = []

    def push(self, id: int) -> str:
        self._pending.append(id)
        text = self._unsent()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        text, self._pending = self._unsent(), []
        return text

    def _unsent(self) -> str:
        return str(self._decode(self._context + self._pending)[len(self._decode(self._context)) :])
