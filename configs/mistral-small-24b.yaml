# launch/run configs/mistral-small-24b.yaml
#
# LoRA on the text model of Mistral Small 3.1, on one GPU of 80 GiB. Its tokenizer has no chat template: set
# data.chat_template to a Jinja file.

model:
  path: mistralai/Mistral-Small-3.1-24B-Instruct-2503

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
