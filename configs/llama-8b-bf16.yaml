# launch/run configs/llama-8b-bf16.yaml
#
# An 8B model in bf16, on every GPU of one machine. To see what it needs first: upcast plan configs/llama-8b-bf16.yaml
# The model is gated: accept its licence on the Hub, and set HF_TOKEN.

model:
  path: meta-llama/Llama-3.1-8B-Instruct

precision:
  compute: bf16

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 4096

train:
  global_batch_size: 32
  epochs: 2
  eval_every: 100

optimizer:
  warmup_steps: 0.03

merge:
  after_training: true
