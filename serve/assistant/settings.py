"""What the endpoint can do beside running a model. It is all off by default."""

from dataclasses import dataclass

from llm.errors import require
from llm.retrieval.index import Method

BUILT_IN_TOOLS = ("calculator", "search", "sql", "python")


@dataclass(frozen=True, kw_only=True)
class AssistantSettings:
    feedback: str | None = None
    """A folder for the rankings that people give on the chat page."""
    index: str | None = None
    """The --out of `raygpt index`. Chat answers are then drawn from its passages."""
    passages: int = 5
    """The most passages for one question."""
    retrieval: Method = "fused"
    """How they are ranked. An index with no encoder goes by keyword."""
    least_similarity: float = 0.4
    """A passage is relevant from this cosine on, or if it has most of the question's words."""
    encoder: str | None = None
    """A folder or a hub name, for /v1/embeddings. Default: that of --index."""
    tools: list[str] | None = None
    """Those that the server runs for the model: calculator, search, sql, python or FILE.py:NAME."""
    database: str | None = None
    """A SQLite file, which the sql tool can read."""
    tool_rounds: int = 4
    """After so many rounds of calls, the model must answer."""
    reward: str | None = None
    """What scores answers for a request's `search`, as for `raygpt ppo`."""
    guard: str | None = None
    """A classifier that screens input and output, with the labels to refuse: MODEL:LABEL,LABEL."""
    guard_threshold: float = 0.5
    """The probability from which a label counts."""

    def __post_init__(self) -> None:
        tools = self.tools or []
        require(min(self.passages, self.tool_rounds) > 0, "--passages and --tool-rounds start at 1")
        require(0 < self.guard_threshold < 1, "--guard-threshold must be between 0 and 1")
        require(self.index or "search" not in tools, "--tools search needs an --index")
        require(("sql" in tools) == bool(self.database), "--tools sql and --database go together")
        for tool in tools:
            require(
                tool in BUILT_IN_TOOLS or ".py" in tool,
                f"--tools {tool}: give {', '.join(BUILT_IN_TOOLS)} or FILE.py:NAME",
            )
