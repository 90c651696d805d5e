# launch/run configs/fp16-embeddings.yaml
#
# An fp16 base and fp16 compute, with the embedding and the head trained whole. PEFT keeps such copies in fp16,
# and torch then stops with "Attempting to unscale FP16 gradients". Here all that trains is fp32. The same
# settings serve OPT and any other family.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  storage: fp16

adapter:
  modules_to_save: [embed_tokens, lm_head]
  ensure_weight_tying: true  # false trains them apart, and the merged model is then untied

precision:
  compute: fp16

data:
  train: data/orders-train.jsonl
  eval: data/orders-eval.jsonl

train:
  global_batch_size: 8
  eval_every: 8
