"""`raygpt generate` and `raygpt chat`: a model in the terminal."""

import sys
from dataclasses import dataclass

from llm import cluster
from llm.chat import Renderer
from llm.console import console, output, say
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.engine.runner import EnginePrecision
from llm.engine.text import SAMPLING_DEFAULTS, default_sampling, stream_text
from llm.errors import UserError
from llm.messages import Conversation, Message
from llm.model.stored import Model
from llm.runs import Result
from llm.sharing import require_shared
from llm.workers import request_workers, run_on_worker


@dataclass(frozen=True, kw_only=True)
class WritingSettings:
    model: str
    """A stage's --out, a checkpoint, a Hugging Face folder or a hub name."""
    max_tokens: int | None = None
    """The most tokens to write. Default: 256, or as many as the context has room for."""
    temperature: float | None = None
    """0 always takes the likeliest token. This and the next four default to the model's own."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    precision: EnginePrecision = "auto"
    """auto computes in bf16 where the hardware does. int8 is faster, and a little less exact."""


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(WritingSettings):
    prompt: str
    """Plain text: no chat template is applied."""


@dataclass(frozen=True, kw_only=True)
class ChatSettings(WritingSettings):
    system: str | None = None
    """The developer message."""
    chat_template: str | None = None
    """A Jinja file, or "default" for ours, in place of the model's."""


def generate(settings: GenerateSettings) -> Result:
    """Continue a text."""
    model = Model.open(settings.model)

    def write() -> Result:
        engine = _engine(model, settings)
        request = _request(engine, model.tokenizer.encode_prompt(settings.prompt), settings)
        text = _write(engine, request)
        return {"text": text, "token_ids": request.response, "finish_reason": request.finish}

    require_shared(model.files_to_share)
    result = run_on_worker(request_workers(1), write)
    if not cluster.is_embedded():  # It was printed on another node.
        output.print(result["text"])
    return result


def chat(settings: ChatSettings) -> Result:
    """Answer each line of the input, until it ends."""
    model = Model.open(settings.model, settings.chat_template)
    renderer, engine = Renderer(model.tokenizer), _engine(model, settings)
    system = [{"role": "system", "content": settings.system}] if settings.system else []
    turns: list[Message] = []

    def next_request() -> Request:
        room = engine.context - (settings.max_tokens or min(256, engine.context // 4))
        while len(ids := renderer.prompt(Conversation(system + turns))) > room and len(turns) > 1:
            del turns[:2]
            say("(the oldest exchange no longer fits, and is forgotten)")
        return _request(engine, ids, settings)

    while line := _read_line():
        if not line.strip():
            continue
        turns.append({"role": "user", "content": line.rstrip("\r\n")})
        try:
            turns.append({"role": "assistant", "content": _write(engine, next_request())})
        except UserError as error:
            turns.pop()
            say(str(error))
    return {"messages": system + turns}


def _read_line() -> str:
    if sys.stdin.isatty():
        console.print("> ", end="")
    return sys.stdin.readline()


def _engine(model: Model, settings: WritingSettings) -> Engine:
    return Engine(model, EngineSettings(precision=settings.precision, max_batch=1))


def _request(engine: Engine, prompt: list[int], settings: WritingSettings) -> Request:
    given = {
        name: value for name in SAMPLING_DEFAULTS if (value := getattr(settings, name)) is not None
    }
    most = settings.max_tokens
    if most is None:
        most = max(1, min(256, engine.context - len(prompt)))
    chosen = default_sampling(engine.model) | given
    return Request(prompt, Sampling(max_tokens=most, seed=settings.seed, **chosen))


def _write(engine: Engine, request: Request) -> str:
    pieces = []
    for piece in stream_text(engine, request):
        pieces.append(piece)
        if not output.quiet:
            print(piece, end="", flush=True)
    output.print()
    return "".join(pieces)
