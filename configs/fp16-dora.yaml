# launch/run configs/fp16-dora.yaml
#
# DoRA on an fp16 base. An adapter does not take the base's dtype: it is fp32 whether it is new, resumed, or read
# from a 16-bit file with adapter.init_from. For another type, replace use_dora with type: loha, lokr or oft.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  storage: fp16

adapter:
  use_dora: true

precision:
  compute: fp16

data:
  train: data/orders-train.jsonl
  eval: data/orders-eval.jsonl

train:
  global_batch_size: 8
  eval_every: 8

optimizer:
  learning_rate: 1e-3
  warmup_steps: 2
