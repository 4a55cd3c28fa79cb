# The default config. It is small enough for a whole study in a few minutes.
name: simulated-city
data:
  simulated: {sensors: 12, days: 21}
horizon: 4
model: {kind: dstgcn, history: 6}
training: {epochs: 6, batch_size: 32, learning_rate: 0.01}
