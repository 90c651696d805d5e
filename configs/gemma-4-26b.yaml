# launch/run configs/gemma-4-26b.yaml
#
# LoRA on the projections and on all 128 experts of each layer of Gemma 4 26B-A4B, on one GPU of 80 GiB.

model:
  path: google/gemma-4-26B-A4B-it

adapter:
  r: 8  # for each expert too
  lora_alpha: 16
  target_parameters: [experts.gate_up_proj, experts.down_proj]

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
