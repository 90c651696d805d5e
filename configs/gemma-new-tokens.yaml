# launch/run configs/gemma-new-tokens.yaml
#
# Gemma in 4 bits, with a larger vocabulary. New rows start near the mean of the trained ones, and so do rows that
# the data uses but the model left at zero, which would otherwise give NaN gradients. Both kinds train in fp32.
# The model is gated: accept its licence on the Hub, and set HF_TOKEN.

model:
  path: google/gemma-2-2b-it
  storage: nf4
  new_tokens: ['{"item":', '"count":', '"city":']

adapter:
  target_modules: [q_proj, v_proj, embed_tokens, lm_head]  # one tied table, exported whole

precision:
  compute: bf16

data:
  train: data/orders-train.jsonl
  eval: data/orders-eval.jsonl

train:
  global_batch_size: 8
  eval_every: 8

optimizer:
  name: adamw_8bit
  warmup_steps: 2

merge:
  after_training: true
