# launch/run configs/gemma-3-27b.yaml
#
# LoRA on the text model of Gemma 3 27B, on one GPU of 80 GiB. The merge keeps the vision tower.

model:
  path: google/gemma-3-27b-it

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 4096

train:
  global_batch_size: 16
  eval_every: 100

optimizer:
  learning_rate: 1e-4
  warmup_steps: 0.03

checkpoint:
  every_steps: 50

merge:
  after_training: true
