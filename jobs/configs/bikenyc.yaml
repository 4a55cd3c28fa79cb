# ST-ResNet on BikeNYC with its authors' lags and learning rate (Zhang, Zheng and Qi, 2017). Put DeepST's
# file into the directory bike-nyc. Metrics cover all 128 cells, including those without a station.
name: bikenyc
data:
  dataset: bikenyc
  readings: bike-nyc/NYC14_M16x8_T60_NewEnd.h5
  holidays: US
faults: {enabled: true}
model: {kind: stresnet, units: 4, closeness: 3, period: 4, trend: 4}
training: {epochs: 100, batch_size: 32, learning_rate: 0.0002, schedule: constant, weight_decay: 0, clip: null}
