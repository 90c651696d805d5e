# launch/cluster configs/llama-70b-nf4.yaml --hostfile HOSTS
#
# A 70B model, quantised to NF4 as it loads, over several nodes. Under Slurm:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 12 --time 4:00:00 \
#     launch/slurm.sbatch configs/llama-70b-nf4.yaml
# Neither downloads anything, so run upcast prepare on this file first. The model is gated: set HF_TOKEN for that.

model:
  path: meta-llama/Llama-3.3-70B-Instruct
  storage: nf4

precision:
  compute: bf16

data:
  train: data/orders-train.jsonl  # a stand-in: set data.train and data.eval to your own files
  eval: data/orders-eval.jsonl
  max_length: 8192

train:
  global_batch_size: 64
  eval_every: 100

optimizer:
  learning_rate: 1e-4
  warmup_steps: 0.03

parallel:
  shard_size: node  # each node holds a copy of the base, so only gradients cross the network

checkpoint:
  every_steps: 50
