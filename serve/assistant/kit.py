"""The assistant's parts, found and checked before any replica starts."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from llm.chat import Renderer
from llm.errors import require
from llm.model.outside import OutsideModel
from llm.retrieval.embedding import pools_by_mean
from llm.retrieval.index import StoredIndex
from llm.retrieval.passages import Passage
from llm.rl.rewards import Panel
from llm.sharing import require_shared
from llm.storage import Location
from llm.user_code import UserFunction
from serve.assistant.calculator import calculator
from serve.assistant.database import schema_of, select
from serve.assistant.guard import GuardChoice
from serve.assistant.sandbox import python, require_sandbox
from serve.assistant.settings import BUILT_IN_TOOLS
from serve.assistant.tools import Found, Toolbox
from serve.settings import ServeSettings, Version
from serve.syntax import Syntax


@dataclass(frozen=True)
class Kit:
    settings: ServeSettings
    feedback: Location | None
    index: StoredIndex | None
    encoder: OutsideModel | None
    database: Location | None
    functions: list[UserFunction]
    rewards: dict[Hashable, Panel]  # By `ids_of`, as a reward model may read a version's ids.
    guard: GuardChoice | None

    @staticmethod
    def open(settings: ServeSettings, versions: list[Version]) -> Kit:
        tools = settings.tools or []
        index = StoredIndex.open(settings.index) if settings.index else None
        encoder = OutsideModel.open(settings.encoder, "--encoder") if settings.encoder else None
        kit = Kit(
            settings,
            Location.of(settings.feedback) if settings.feedback else None,
            index,
            encoder or (index.encoder if index else None),
            Location.of(settings.database) if settings.database else None,
            [UserFunction.open(tool, "--tools") for tool in tools if tool not in BUILT_IN_TOOLS],
            _open_rewards(settings.reward, versions) if settings.reward else {},
            GuardChoice.open(settings.guard, settings.guard_threshold) if settings.guard else None,
        )
        kit._check(versions)
        return kit

    def toolbox(self, find: Callable[[str], list[Passage]]) -> Toolbox:
        def search(query: str) -> Found:
            """Search the documents. Cite what you use by its number, like [1]."""
            return Found(find(query))

        def sql(query: str) -> dict[str, Any]:
            return select(Path(str(self.database)), query)

        if self.database:
            sql.__doc__ = f"Run a SQLite SELECT on: {schema_of(Path(self.database.uri))}"
        built_in: list[Callable[..., Any]] = [calculator, search, sql, python]
        chosen = [tool for tool in built_in if tool.__name__ in (self.settings.tools or [])]
        return Toolbox(chosen + [function.find() for function in self.functions])

    def _check(self, versions: list[Version]) -> None:
        require(not self.database or self.database.is_local, "--database must be a file on disk")
        if self.toolbox(lambda _: []).offered:
            for version in versions:
                tokenizer = version.model.tokenizer
                require(
                    tokenizer.chat_template and Syntax.of(Renderer(tokenizer)).calls,
                    f"--tools: the chat template of {version.name} has no tool calls that we read",
                )
        if self.encoder:
            pools_by_mean(self.encoder)
        is_file = self.feedback and self.feedback.is_file()
        require(not is_file, f"--feedback {self.feedback} must be a folder")
        sources: list[Any] = [self.encoder, self.index and self.index.encoder]
        sources += [self.guard and self.guard.source]
        sources += [part for panel in self.rewards.values() for part in panel.parts.values()]
        files = [file for source in sources if source for file in source.files_to_share]
        files += [function.file for function in self.functions]
        files += filter(None, [self.database, self.index and self.index.folder])
        require_shared(files, self.feedback, "--feedback")

    def check_host(self) -> None:
        if "python" in (self.settings.tools or []):
            require_sandbox()


def ids_of(version: Version) -> Hashable:
    """It is the same for versions that write a conversation as the same ids."""
    tokenizer = version.model.tokenizer
    return tokenizer.definition, tokenizer.chat_template, *version.model.stop_ids


def _open_rewards(name: str, versions: list[Version]) -> dict[Hashable, Panel]:
    models = {ids_of(version): version.model for version in versions}
    return {ids: Panel.open([name], [1.0], model, datetime.now()) for ids, model in models.items()}
