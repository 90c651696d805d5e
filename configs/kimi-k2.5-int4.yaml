# launch/cluster configs/kimi-k2.5-int4.yaml --hostfile HOSTS
#
# LoRA on the latent attention, the dense layer and the shared experts, on 64 GPUs of 80 GiB. The routed experts stay
# frozen, in int4. The repository has its tokenizer only as custom code: set model.tokenizer to a folder with a
# tokenizer.json and a chat template. Run upcast prepare on this file first.

model:
  path: moonshotai/Kimi-K2.5

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 2048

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
