# GRPO on GSM8K's word problems: a response earns 1 if its final number is the answer's.
# The files are train.jsonl and test.jsonl from github.com/openai/grade-school-math.
# Fits cluster/kuberay/raycluster.yaml.
#   raygpt submit --address URL -- \
#     run gsm8k --grpo.data TRAIN --grpo.eval-data TEST --out s3://BUCKET/runs/gsm8k

grpo:
  model: Qwen/Qwen2.5-1.5B-Instruct
  system: "Reason step by step, and end with the answer as #### NUMBER."
  reward: final-number
  steps: 200
  batch-size: 512
  group-size: 8
  seq-len: 1024
  max-tokens: 512
  lr: 2e-6
  workers: 8
