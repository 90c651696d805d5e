# launch/cluster configs/glm-4.5-air.yaml --hostfile HOSTS
#
# LoRA on the projections and on all 128 experts of each layer, on 8 GPUs of 80 GiB. Run upcast prepare on this
# file first.

model:
  path: zai-org/GLM-4.5-Air

adapter:
  r: 4  # for each expert too
  lora_alpha: 8
  target_parameters: [mlp.experts.gate_up_proj, mlp.experts.down_proj]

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

parallel:
  shard_optimizer: true

checkpoint:
  every_steps: 50

merge:
  after_training: true
