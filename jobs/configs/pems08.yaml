# DSTGCN with the patent's settings, on PeMSD8: 170 Caltrans PeMS sensors, July and August 2016,
# as published by Guo et al. (2019). Without `model` and `training`, stforecast's defaults apply.
# With jobs/ablate_dstgcn.py or jobs/tune_dstgcn.py, this is the full protocol of its studies.
name: pems08
data:
  dataset: pems08
  inputs: all  # also occupancy and speed
  graph_values: null  # the file's distances
  graph_completion: shortest_paths
split: {validation: 0.1, test: 0.2}  # published tables use validation: 0.2, with the same test span
faults: {enabled: true}
model:
  kind: dstgcn
  history: 12
  width: 64
  heads: 8
  layers: 1
  activation: relu
  similarity: cosine
  recency_bias: false  # neither this nor predict_change is in the patent
  predict_change: false
training:
  batch_size: 64
  optimiser: adamw  # without weight decay, plain Adam
  learning_rate: 0.01
  weight_decay: 0
  # Assumed: the patent gives 0.01 as the initial rate and stops early, but specifies none of these.
  # At a constant rate without clipping, training diverges.
  schedule: one_cycle
  clip: 5
  epochs: 25
  patience: 10
study: {seeds: 3}
