# launch/cluster configs/nemotron-3-super.yaml --hostfile HOSTS
#
# LoRA on the Mamba-2 layers' inputs, the attention and the shared experts, on 8 GPUs of 80 GiB. The routed experts
# stay frozen, in NVFP4. Run upcast prepare on this file first.

model:
  path: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4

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
