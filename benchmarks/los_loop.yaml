# A week of METR-LA's speeds (Li et al., 2018; Zhao et al., 2019), at 70/10/20.
# Pass data.readings=los_speed.csv and data.graph=adj_mx.pkl.
name: los-loop
data:
  start: 2012-03-01
  interval: 5min
  channels: [speed]
