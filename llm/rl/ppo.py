"""`raygpt ppo`: raise a model's reward, while it stays near where it started."""

from dataclasses import replace

from llm.data.examples import Encoder, load_dataset
from llm.data.readers import find_files
from llm.errors import require
from llm.hardware import Hardware, probe_hardware
from llm.model.config import GPTConfig
from llm.model.memory import cache_bytes_per_token, count_parameters
from llm.model.stored import Model
from llm.rl.driver import HELD_OUT_EPISODES, drive
from llm.rl.rewards import ModelReward, Reward, open_reward
from llm.rl.settings import PPOJob, PPOSettings
from llm.runs import Result, Run, improvement, started_on
from llm.storage import fingerprint
from llm.train.finetune import finetuning_lr
from llm.train.journal import require_wandb
from llm.train.plan import Workload, make_plan
from llm.train.pretrain import rates_for
from llm.train.settings import FREE
from llm.train.supervisor import Watch, supervise
from llm.workers import request_workers

LR_SHARE = 0.15  # Of the rate for SFT.


def ppo(settings: PPOSettings) -> Result:
    """Run PPO on prompts, against a reward model or a Python function."""
    require_wandb(settings.wandb)
    workers, today = request_workers(settings.workers), started_on(settings.out)
    files, eval_files = find_files(settings.data), find_files(settings.eval_data or [])
    policy = Model.open(settings.model, settings.chat_template).as_writer()
    reward = open_reward(settings.reward, policy, today)
    limit = settings.length_for(policy.config.context)
    room = limit - settings.max_tokens
    require(
        room > 0,
        f"--max-tokens {settings.max_tokens} leaves no room for a prompt in {limit} tokens",
    )
    data = load_dataset(files, eval_files, Encoder(policy.tokenizer, room, today).prompt)

    sizes = [len(prompt.ids) + settings.max_tokens for prompt in data.train + data.held_out]
    longest, mean_size = max(sizes), sum(sizes) / len(sizes)
    settings = _settle(replace(settings, seq_len=limit), policy).sized(len(data.train), mean_size)
    settings = settings.evaluating(min(len(data.held_out), HELD_OUT_EPISODES) // 4)

    inputs = {
        "data": fingerprint(files),
        "eval_data": fingerprint(eval_files),
        "model": policy.fingerprint,
        "reward": reward.fingerprint,
    }
    run = Run.open("ppo", settings, inputs, FREE, policy.files_to_share + reward.files_to_share)
    if run.result:
        return run.result

    critic, hardware = _critic(policy, reward, longest), probe_hardware(workers, settings.precision)
    tokens = settings.total_steps * settings.step_examples * mean_size * settings.passes
    larger = max(policy.config, critic.config, key=count_parameters)
    work = workload(larger, longest, -(-settings.step_examples // workers.least), tokens, hardware)
    plan = make_plan(settings, larger, work, workers, hardware)
    run.record("plan", plan.choices)
    policy_rates = rates_for(settings, policy.config)
    critic_rates = rates_for(replace(settings, lr=settings.critic_lr), critic.config)
    job = PPOJob(
        settings, run.out, policy, critic, reward, plan, policy_rates, critic_rates, longest
    )

    def attempt(watch: Watch) -> None:
        drive(replace(job, plan=plan.on(watch.count)), data, watch)

    trained, state = supervise(run.out, settings.total_steps, workers, attempt)
    trained.save(run.out / "model")
    return run.finish(
        {"steps": settings.steps, "examples": len(data.train), "dropped": data.dropped}
        | improvement("reward", state["before"].get("reward"), state["after"].get("reward"))
    )


def workload(
    config: GPTConfig, longest: int, episodes: int, tokens: float, hardware: Hardware
) -> Workload:
    """A policy and a critic learn, beside an engine with a worker's `episodes` in its cache.

    The reference and the reward model take turns on the device.
    """
    frozen = 2 * count_parameters(config) * hardware.dtype.itemsize
    frozen += episodes * longest * cache_bytes_per_token(config, hardware.dtype.itemsize)
    return Workload(longest, longest, tokens, ragged=True, copies=2, frozen_bytes=frozen)


def _settle(settings: PPOSettings, policy: Model) -> PPOSettings:
    lr = settings.lr or LR_SHARE * finetuning_lr(policy.config, settings.optimizer)
    penalty = settings.unfinished_penalty
    if penalty is None:  # A plain language model is not expected to stop.
        penalty = float(policy.tokenizer.chat_template is not None)
    return replace(
        settings, lr=lr, critic_lr=settings.critic_lr or 3 * lr, unfinished_penalty=penalty
    )


def _critic(policy: Model, reward: Reward, longest: int) -> Model:
    """The reward model, if it can read the policy's ids. Otherwise the policy, with a new head."""
    if (
        isinstance(reward, ModelReward)
        and reward.reads_policy_ids
        and reward.model.config.context >= longest
    ):
        return reward.model
    return policy.as_scorer()
