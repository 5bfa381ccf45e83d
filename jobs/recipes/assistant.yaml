# A small hub model and your own files, through SFT, a reward model and PPO. It runs on a CPU, slowly.
#   raygpt run assistant --sft.data TALKS --reward.data PAIRS --ppo.data PROMPTS --out runs/assistant

sft:
  model: HuggingFaceTB/SmolLM2-135M
  seq-len: 1024

reward:
  seq-len: 1024

ppo:
  steps: 50
  batch-size: 32
  minibatches: 2
  seq-len: 512
  max-tokens: 96
