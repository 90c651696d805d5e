# launch/run configs/flan-t5-fp16.yaml
#
# flan-T5 on GPUs without bf16, such as the T4. Its feed-forward outputs can pass fp16's range, so rows are scaled
# on their way into each fp16 product and the result is taken in fp32. Nothing is clamped. A CPU rounds the same way.

model:
  path: google/flan-t5-base
  new_tokens: ["{", "}"]  # the answers are JSON, and T5 has no braces

precision:
  compute: fp16

data:
  train: data/orders-train.jsonl
  eval: data/orders-eval.jsonl
  max_length: 512
  max_target_length: 128

train:
  global_batch_size: 8
  eval_every: 8

optimizer:
  learning_rate: 1e-3
  warmup_steps: 2
