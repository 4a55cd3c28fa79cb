# The default config of a job whose model needs a grid.
name: simulated-grid
data:
  simulated: {sensors: 16, days: 21, grid: true}
horizon: 1
model: {kind: stresnet, width: 16}
training: {epochs: 4, learning_rate: 0.005}
