# PeMSD8's flows under the split of published tables, with the default model, training and fault detection.
# Pass data.readings=PEMS08_flow.npz (the flow channel of PEMS08.npz) and data.graph=PEMS08.csv.
name: pems08
data:
  dataset: pems08
  channels: [flow]
  inputs: all
  graph_values: null  # those of the file
faults: {enabled: true}
