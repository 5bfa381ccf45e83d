# GPT-2 124M from scratch, on 8 GPUs. Fits cluster/kuberay/rayjob.yaml.
#   raygpt submit --address URL -- \
#     run gpt2-124m --prepare.data s3://BUCKET/text --out s3://BUCKET/runs/gpt2

prepare:
  tokenizer: openai-community/gpt2

pretrain:
  model: gpt2-124m
  tokens: 10B
  batch-size: 512
  workers: 8
