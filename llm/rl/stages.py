"""`raygpt ppo` and `raygpt grpo`: raise a model's reward, while it stays near where it started."""

from dataclasses import replace

from llm.data.feeds import WindowFeed
from llm.data.shards import Shards
from llm.errors import require
from llm.hardware import Hardware, probe_hardware
from llm.model.config import GPTConfig
from llm.model.memory import cache_bytes_per_token, count_parameters
from llm.model.stored import Model
from llm.rl.driver import HELD_OUT_EPISODES, drive
from llm.rl.reward_models import ModelReward
from llm.rl.rewards import Panel
from llm.rl.settings import RL_FREE, GRPOSettings, PPOSettings, RLJob, RLSettings
from llm.runs import Result, Run, started_on, stored_config
from llm.storage import Location
from llm.train.checkpoint import list_checkpoints, outcome
from llm.train.journal import require_wandb
from llm.train.plan import Workload, make_plan
from llm.train.supervisor import Watch, supervise
from llm.workers import Workers, parse_range, request_workers

LR_SHARE = 0.15  # Of the rate for SFT.
REWARD_SETTINGS = ("reward", "reward_weight", "eval_reward")


def ppo(settings: PPOSettings) -> Result:
    """Run PPO on prompts: a critic shares each response's reward out among its tokens."""
    return reinforce("ppo", settings)


def grpo(settings: GRPOSettings) -> Result:
    """Run GRPO on prompts: several responses to each are judged against one another."""
    return reinforce("grpo", settings)


def reinforce(command: str, settings: RLSettings) -> Result:
    require_wandb(settings.wandb)
    (workers, learners), today = _request_workers(settings), started_on(settings.out)
    policy = Model.open(settings.model, settings.chat_template).as_writer()
    names = settings.reward + ([settings.eval_reward] if settings.eval_reward else [])
    rewards = Panel.open(
        names, settings.reward_weight or [1.0] * len(settings.reward), policy, today
    )
    limit = settings.length_for(policy.config.context)
    require(
        limit > settings.max_tokens,
        f"--max-tokens {settings.max_tokens} leaves no room for a prompt in {limit} tokens",
    )
    encoder = settings.encoder(policy.tokenizer, limit - settings.max_tokens, today)
    data, inputs = settings.load(rewards.checking(encoder.prompt))

    sizes = [len(prompt.ids) + settings.max_tokens for prompt in data.train + data.held_out]
    longest, mean_size = max(sizes), sum(sizes) / len(sizes)
    settings = _settle(replace(settings, seq_len=limit), policy)
    settings = settings.sized(len(data.train) * settings.samples, mean_size)
    settings = settings.evaluating(min(len(data.held_out), HELD_OUT_EPISODES) // 4)

    inputs |= rewards.fingerprints() | {"model": policy.fingerprint}
    shared = [
        *policy.files_to_share,
        *(f for p in rewards.parts.values() for f in p.files_to_share),
    ]
    pretraining = None
    if settings.pretrain_data:
        shards = Shards.open(settings.pretrain_data)
        shards.require_tokenizer(policy.tokenizer, settings.model)
        inputs["pretrain_data"], shared = shards.fingerprint, [*shared, shards.folder]
        shape = (
            round(mean_size),
            policy.tokenizer.start_id,
            -(-settings.step_examples // settings.minibatches),
        )
        pretraining = WindowFeed([shards.stream("train")], *shape, settings.seed)
    critic = _critic(settings, policy, rewards, longest) if command == "ppo" else None
    free = (*RL_FREE, *(REWARD_SETTINGS if settings.allow_reward_change else ()))
    run = Run.open(command, settings, inputs, free, shared)
    if run.result:
        return run.result

    run.record("critic", {"from": critic and critic.source})
    policy = settings.adapt(policy)
    critic = critic and critic.with_adapter(settings.lora, settings.seed)
    hardware = probe_hardware(workers, settings.precision)
    tokens = settings.total_steps * settings.step_examples * mean_size * settings.passes
    larger = max(policy.config, (critic or policy).config, key=count_parameters)
    work = workload(settings, larger, longest, tokens, learners.least, hardware)
    plan = make_plan(settings, larger, work, learners, hardware)
    run.record("plan", plan.choices)
    critic_settings = replace(settings, lr=getattr(settings, "critic_lr", settings.lr))
    rates = (
        settings.rates(policy.config.width),
        critic_settings.rates((critic or policy).config.width),
    )
    job = RLJob(settings, run.out, policy, critic, rewards, plan, *rates, longest, pretraining)

    def attempt(watch: Watch) -> None:
        drive(replace(job, plan=plan.on(watch.count - workers.least + learners.least)), data, watch)

    trained, state = supervise(run.out, settings.total_steps, workers, attempt)
    trained.save(run.out / "model")
    return run.finish(
        {"steps": settings.steps, "examples": len(data.train), "dropped": data.dropped}
        | outcome(run.out, state, "reward")
    )


def workload(
    settings: RLSettings,
    config: GPTConfig,
    longest: int,
    tokens: float,
    learners: int,
    hardware: Hardware,
) -> Workload:
    """What shares a learner's device: an engine, and either its cache or one frozen model."""
    itemsize, engines = hardware.dtype.itemsize, 0 if settings.rollout_workers else 1
    weights = count_parameters(config) * itemsize
    cache = (
        -(-settings.step_examples // learners) * longest * cache_bytes_per_token(config, itemsize)
    )
    passing = weights + engines * cache if settings.overlap else max(weights, engines * cache)
    copies = 1 + isinstance(settings, PPOSettings)
    return Workload(
        longest, longest, tokens, True, copies, frozen_bytes=engines * weights + passing
    )


def _request_workers(settings: RLSettings) -> tuple[Workers, Workers]:
    """All of them, and the learners among them."""
    apart = settings.rollout_workers + settings.reward_workers
    if not apart:
        return (workers := request_workers(settings.workers)), workers
    all_others = max(request_workers(None).most - apart, 1)
    least, most = parse_range(settings.workers or all_others, "--workers")
    flag = "with those for rollouts and rewards, --workers"
    workers = request_workers(f"{least + apart}:{most + apart}", flag)
    return workers, replace(workers, least=workers.least - apart, most=workers.most - apart)


def _settle(settings: RLSettings, policy: Model) -> RLSettings:
    settings = replace(settings, lr=settings.lr or LR_SHARE * settings.usual_lr(policy.config))
    if not isinstance(settings, PPOSettings):
        return settings
    penalty = settings.unfinished_penalty
    if penalty is None:  # A plain language model is not expected to stop.
        penalty = float(policy.tokenizer.chat_template is not None)
    critic_lr = settings.critic_lr or 3 * (settings.lr or 0)
    return replace(settings, critic_lr=critic_lr, unfinished_penalty=penalty)


def _critic(settings: RLSettings, policy: Model, rewards: Panel, longest: int) -> Model:
    """A reward model that can read the policy's ids, or else the policy with a new head."""
    out, trained_on = Location.of(settings.out), [*rewards.parts.values()][: len(rewards.weights)]
    earlier = (stored_config(out) or {}).get("critic", {}).get("from")
    if settings.allow_reward_change and earlier and list_checkpoints(out):
        return (policy if earlier == policy.source else Model.open(earlier)).as_scorer()
    for part in trained_on:
        if (
            isinstance(part, ModelReward)
            and part.reads_policy_ids
            and part.model.config.context >= longest
        ):
            return part.model
    return policy.as_scorer()
