# The whole path in a few minutes on two cores, with nothing downloaded.
# A stage's model, tokenizer and shards default to what the stages before it wrote.
#   raygpt run quickstart --out runs/quickstart

sample-data:

tokenizer:
  data: "{out}/sample-data/corpus.jsonl"
  vocab-size: 2048

prepare:

pretrain:
  model: tiny
  steps: 220
  batch-size: 32
  seq-len: 128
  workers: "1:2"
  zero: 2

sft:
  data: "{out}/sample-data/conversations.jsonl"
  eval-data: "{out}/sample-data/conversations-held-out.jsonl"
  optimizer: muon
  lr: 0.003
  epochs: 1
  batch-size: 64
  workers: "1:2"

reward:
  data: "{out}/sample-data/rule-made-pairs.jsonl"
  eval-data: "{out}/sample-data/rule-made-pairs-held-out.jsonl"
  lr: 1e-3
  epochs: 1
  batch-size: 32
  workers: "1:2"

ppo:
  data: "{out}/sample-data/conversations.jsonl"
  eval-data: "{out}/sample-data/conversations-held-out.jsonl"
  steps: 25
  batch-size: 64
  minibatches: 2
  max-tokens: 32
  lr: 2e-4
  kl-weight: 0.2
  eval-every: 25
  workers: "1:2"

tour:
  model: ["{out}/pretrain", "{out}/sft", "{out}/ppo"]
  data: "{out}/sample-data/conversations-held-out.jsonl"
