# A 7B model from scratch, on 4 to 8 nodes of 8 GPUs. Fits cluster/kuberay/raycluster.yaml.
#   raygpt submit --address URL -- \
#     run 7b --tokenizer.data s3://BUCKET/text --out s3://BUCKET/runs/7b

tokenizer:
  vocab-size: 65536

prepare:

pretrain:
  model: 7b
  tokens: 150B
  batch-size: 512
  lr: 0.005
  weight-decay: 0.02
  workers: "32:64"
