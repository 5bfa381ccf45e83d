"""The bodies of OpenAI's requests. A field that we would have to ignore is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)
from starlette.requests import Request as HttpRequest

from llm.engine.request import Sampling
from llm.engine.text import SAMPLING_DEFAULTS
from llm.errors import UserError, require

MOST_CHOICES, MOST_TOOLS, MOST_BODY_BYTES = 64, 128, 8 << 20
MOST_BIASES, MOST_ECHOED_LOGPROBS = 1024, 1 << 18
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Ids = Annotated[
    list[StrictInt], Field(fail_fast=True)
]  # Or each bad item of a long list is described.
Penalty = Annotated[float, Field(ge=-2, le=2)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @staticmethod
    def of(error: Exception) -> ApiError:
        return error if isinstance(error, ApiError) else ApiError(400, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


async def read_body[M: BaseModel](http: HttpRequest, kind: type[M]) -> M:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MOST_BODY_BYTES:
            raise ApiError(413, f"the body is over the limit of {MOST_BODY_BYTES >> 20} MB")
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        raise UserError(": ".join([*map(str, first["loc"][:1]), message])) from None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def require_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given for that type, and for no other")
        return self


class Function(BaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class Search(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: Literal["best_of", "vote", "tree"]
    n: Annotated[int, Field(ge=2, le=MOST_CHOICES)] = 8


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Other fields are accepted if they do not bear on the answer, or have the value given here.
    HARMLESS: ClassVar = {"metadata", "safety_identifier", "service_tier", "prompt_cache_key"}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "modalities": [["text"]],
        "store": [False],
        "suffix": [""],
    }

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def limit_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MOST_BIASES:
            raise ValueError(f"at most {MOST_BIASES} tokens can have one")
        return biases

    @model_validator(mode="after")
    def refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.HARMLESS and value not in [None, *self.NEUTRAL.get(name, [])]:
                raise ValueError(f"{name} is not supported")
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        return form.json_schema.definition if form.json_schema else {"type": "object"}

    def sampling(self, defaults: dict[str, Any], choice: int) -> Sampling:
        names = (
            *SAMPLING_DEFAULTS,
            "max_tokens",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
        )
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        given |= {"stop_ids": ()} if self.ignore_eos else {}
        # The first choice draws what `raygpt generate` draws from the same seed.
        seed = f"{self.seed} {choice}" if choice and self.seed is not None else self.seed
        return Sampling(seed=seed, **defaults | given)


class ChatBody(Body):
    messages: list[Any]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    # Tools reach the template as they were written, so they are also kept unparsed.
    tools: Annotated[list[dict[str, Any]], Field(max_length=MOST_TOOLS, fail_fast=True)] | None = (
        None
    )
    parsed_tools: Annotated[list[Tool], Field(fail_fast=True)] | None = Field(
        None, validation_alias="tools"
    )
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # For the assistant.
    truncation: Literal["auto", "disabled"] | None = None
    retrieval: Literal[False] | None = None
    search: Search | None = None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def offering(self, tools: list[dict[str, Any]]) -> Self:
        return self.but(tools=tools, parsed_tools=[Tool(**tool) for tool in tools])

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def callable(self) -> list[Function]:
        """Those that the answer may call."""
        offered, choice = [tool.function for tool in self.parsed_tools or []], self.tool_choice
        if isinstance(choice, Tool):
            offered = [function for function in offered if function.name == choice.function.name]
        require(offered or not self.must_call, "tool_choice asks for a tool that is not in tools")
        return [] if choice == "none" else offered

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    def sampling(self, defaults: dict[str, Any], choice: int) -> Sampling:
        self.max_tokens = self.most_tokens
        return super().sampling(defaults | {"top_logprobs": self.top_logprobs or 0}, choice)


class CompletionBody(Body):
    prompt: (
        str
        | Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Ids], Field(fail_fast=True)]
    )
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def sampling(self, defaults: dict[str, Any], choice: int) -> Sampling:
        scored = self.echo and self.logprobs is not None
        wanted = {"top_logprobs": self.logprobs or 0, "score_from": 1 if scored else None}
        return super().sampling(defaults | wanted, choice)
