# ST-ResNet on TaxiBJ (Zhang, Zheng and Qi, 2017), by the recipe of the tutorial in the repository
# moon-hotel/DeepLearningWithMe. Put DeepST's files into the directory taxi-bj.
name: taxibj
data:
  dataset: taxibj
  readings: taxi-bj/BJ*_M32x32_T30_InOut.h5
  holidays: taxi-bj/BJ_Holiday.txt
  weather: taxi-bj/BJ_Meteorology.h5
split: {validation: 28d}  # the tutorial has no validation span
faults: {enabled: true}
model: {kind: stresnet, units: 4, closeness: 3, period: 1, trend: 1}
training: {epochs: 50, batch_size: 64, learning_rate: 0.004, schedule: one_cycle, weight_decay: 0}
