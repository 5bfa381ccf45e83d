"""The settings of `raygpt serve`."""

import math
from dataclasses import dataclass

from llm.engine.engine import EngineSettings
from llm.errors import require
from llm.model.stored import Model
from serve.assistant.settings import AssistantSettings


@dataclass(frozen=True)
class Version:
    name: str  # What clients ask for. Versions that share it split its traffic.
    label: str  # What responses give as their system_fingerprint.
    weight: float
    model: Model


@dataclass(frozen=True, kw_only=True)
class ServeSettings(AssistantSettings, EngineSettings):
    model: list[str]
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name. Several can be served."""
    name: list[str] | None = None
    """What clients call each model, or one name for all. Default: the last part of its path."""
    weight: list[float] | None = None
    """Each model's share of the traffic, among those with its name. Default: equal shares."""
    address: str | None = None
    """The URL of a cluster's Jobs API. The endpoint is deployed there, and left running."""
    host: str = "127.0.0.1"
    """Any address but loopback needs a key in RAYGPT_API_KEY, or --allow-anonymous."""
    port: int = 8000
    """0 takes any free port."""
    allow_anonymous: bool = False
    """Answer anyone who can reach --host."""
    replicas: int | str = 1
    """A number, or MIN:MAX to follow the load. Each replica has every model, on one device."""
    downscale_after: float = 300
    """Seconds of low load after which a replica goes."""
    max_waiting: int = 1024
    """Sequences that may queue at a replica, beside those that run. More are answered with 429."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""
    log: str | None = None
    """A file for a line on each request. Default: the terminal, or on a cluster, Ray's logs."""
    log_prompts: bool = False
    """Put each request's prompt in its line."""

    def __post_init__(self) -> None:
        AssistantSettings.__post_init__(self)
        EngineSettings.__post_init__(self)
        count = len(self.model)
        require(count, "give a --model")
        require(len(self.names) == count, "give one --name, or one for each --model")
        require(self.name or len(set(self.names)) == count, "give each --model a --name")
        require(len(self.weights) == count, "give a --weight for each --model")
        require(all(0 < weight < math.inf for weight in self.weights), "--weight must be above 0")
        require(self.max_waiting >= 0, "--max-waiting cannot be negative")

    @property
    def folders(self) -> list[str]:
        return [path.rstrip("/").rpartition("/")[2] for path in self.model]

    @property
    def names(self) -> list[str]:
        return (
            self.name * len(self.model)
            if self.name and not self.name[1:]
            else self.name or self.folders
        )

    @property
    def weights(self) -> list[float]:
        return self.weight or [1.0] * len(self.model)
