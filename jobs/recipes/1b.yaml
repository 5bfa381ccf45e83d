# A 1B model from scratch, on 2 to 4 nodes of 8 GPUs. Fits cluster/aws.yaml.
#   raygpt submit --address URL -- \
#     run 1b --tokenizer.data s3://BUCKET/text --out s3://BUCKET/runs/1b

tokenizer:
  vocab-size: 65536

prepare:

pretrain:
  model: 1b
  tokens: 30B
  batch-size: 512
  lr: 0.01
  weight-decay: 0.02
  workers: "16:32"
