# ST-ResNet on TaxiBJ as its authors train it (Zhang, Zheng and Qi, 2017): their best variant,
# L12-E-BN, with plain Adam and early stopping. Put DeepST's files into the directory taxi-bj.
name: taxibj-authors
data:
  dataset: taxibj
  readings: taxi-bj/BJ*_M32x32_T30_InOut.h5
  holidays: taxi-bj/BJ_Holiday.txt
  weather: taxi-bj/BJ_Meteorology.h5
faults: {enabled: true}
model: {kind: stresnet, units: 12}
training:
  batch_size: 32
  learning_rate: 0.0002
  schedule: constant
  weight_decay: 0
  clip: null
  epochs: 100  # the authors specify neither epochs nor patience
  patience: 10
