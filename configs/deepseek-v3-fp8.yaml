# launch/cluster configs/deepseek-v3-fp8.yaml --hostfile HOSTS
#
# LoRA on the latent attention, the dense layers and the shared experts, on 64 GPUs of 80 GiB. The routed experts
# stay frozen, and everything stays in fp8. Run upcast prepare on this file first.

model:
  path: deepseek-ai/DeepSeek-V3

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 4096

train:
  global_batch_size: 128
  eval_every: 100

optimizer:
  learning_rate: 1e-4
  warmup_steps: 0.03

checkpoint:
  every_steps: 50

merge:
  after_training: true
