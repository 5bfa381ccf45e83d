# An 8B hub model through SFT, a reward model and PPO, on 2 nodes of 8 H100.
# Fits cluster/kuberay/raycluster.yaml.
#   raygpt submit --address URL -- \
#     run ppo-8b --sft.data TALKS --reward.data PAIRS --ppo.data PROMPTS --out s3://BUCKET/runs/8b

sft:
  model: Qwen/Qwen3-8B-Base
  chat-template: default
  batch-size: 128
  seq-len: 4096
  workers: 16

reward:
  batch-size: 128
  seq-len: 2048
  workers: 16

ppo:
  steps: 500
  batch-size: 512
  seq-len: 1536
  max-tokens: 512
  workers: 16
