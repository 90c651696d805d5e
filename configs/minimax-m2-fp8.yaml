# launch/cluster configs/minimax-m2-fp8.yaml --hostfile HOSTS
#
# LoRA on the attention and on all 256 experts of each layer of a block-scaled fp8 model. The weights stay in 8 bits,
# and merge back to the same layout. The experts stay on their ranks, and tokens travel to them in bf16. Run upcast
# prepare on this file first.

model:
  path: MiniMaxAI/MiniMax-M2

adapter:
  r: 4  # for each expert: 0.7 billion values in all
  lora_alpha: 8
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  target_parameters: [mlp.experts.gate_up_proj, mlp.experts.down_proj]

precision:
  compute: bf16  # fp8 multiplies attention's projections in 8 bits, on Ada and later

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 4096

train:
  global_batch_size: 64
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
