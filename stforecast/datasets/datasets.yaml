# The named data sets. catalogue.py has the schema, and files.yaml the target of each dataset:// URL.
# A protocol holds sections of a config. Published scores are for raw readings, so `faults` is off.

# The split of Song et al. (2020). Most published networks read only flow, and an unweighted graph.
pems03:
  description: Flow at 358 sensors in Caltrans District 3, September to November 2018
  credit: Caltrans PeMS; Song et al., 2020
  history: 12
  models: &graph_models [stid, gwnet, agcrn]
  protocol: &pems
    data:
      <<: &pems_data {interval: 5min, target: flow, inputs: targets, missing: 0, graph_values: links}
      readings: dataset://pems03/PEMS03.npz
      graph: dataset://pems03/PEMS03.csv
      ids: dataset://pems03/PEMS03.txt
      channels: [flow]
      start: 2018-09-01  # without a time zone: 4 November has 288 rows, although the clocks changed
    split: {validation: 0.2, test: 0.2}
    horizon: 12
    faults: &raw {enabled: false}

pems04:
  description: Flow at 307 sensors in the San Francisco Bay Area, January and February 2018
  credit: Caltrans PeMS; Guo et al., 2019
  history: 12
  models: *graph_models
  protocol:
    <<: *pems
    data:
      <<: *pems_data
      readings: dataset://pems04/PEMS04.npz
      graph: dataset://pems04/PEMS04.csv
      channels: [flow, occupancy, speed]
      start: 2018-01-01
      timezone: America/Los_Angeles

pems07:
  description: Flow at 883 sensors in Caltrans District 7, 98 days from May 2017
  credit: Caltrans PeMS; Song et al., 2020
  history: 12
  models: *graph_models
  protocol:
    <<: *pems
    data:
      <<: *pems_data
      readings: dataset://pems07/PEMS07.npz
      graph: dataset://pems07/PEMS07.csv
      channels: [flow]
      start: 2017-05-01
      timezone: America/Los_Angeles

pems08:
  description: Flow at 170 sensors in San Bernardino, July and August 2016
  credit: Caltrans PeMS; Guo et al., 2019
  history: 12
  models: *graph_models
  protocol:
    <<: *pems
    data:
      <<: *pems_data
      readings: dataset://pems08/PEMS08.npz
      graph: dataset://pems08/PEMS08.csv
      channels: [flow, occupancy, speed]
      start: 2016-07-01
      timezone: America/Los_Angeles

# Each time in `split` is the first target of that part in DCRNN's 70/10/20 split of samples.
# Fractions would give other spans, because they do not count steps without any reading.
metr-la:
  description: Speed at 207 sensors in Los Angeles County, March to June 2012
  credit: Li et al., 2018
  history: 12
  models: *graph_models
  protocol:
    data:  # without a time zone: the file has rows for the hour that the clocks skipped
      readings: dataset://metr-la/metr-la.h5
      graph: dataset://metr-la/adj_mx.pkl
      locations: dataset://metr-la/graph_sensor_locations.csv
      channels: [speed]
      missing: 0
    split: {validation: "2012-05-23T06:50", test: "2012-06-04T04:15"}
    horizon: 12
    faults: *raw

pems-bay:
  description: Speed at 325 sensors in the San Francisco Bay Area, January to June 2017
  credit: Caltrans PeMS; Li et al., 2018
  history: 12
  models: *graph_models
  protocol:
    data:
      readings: dataset://pems-bay/pems-bay.h5
      graph: dataset://pems-bay/adj_mx_bay.pkl
      locations: dataset://pems-bay/graph_sensor_locations_bay.csv
      timezone: America/Los_Angeles
      channels: [speed]
      missing: 0
    split: {validation: "2017-05-07T16:45", test: "2017-05-25T18:50"}
    horizon: 12
    faults: *raw

# Each time in `split` is the first target of that part in LargeST's 60/20/20 split of samples.
largest-sd:
  description: Flow at 716 sensors in San Diego, 2019
  credit: &largest_credit Caltrans PeMS; Liu et al., 2023 (CC BY-NC 4.0)
  history: 12
  models: *graph_models
  protocol: &largest
    data:
      <<: &largest_data
        layout: wide
        graph: dataset://largest/edges.parquet
        locations: dataset://largest/ca_meta.csv
        channels: [flow]
        missing: 0
      readings: dataset://largest/sd.parquet
    split: {validation: "2019-08-07T23:30", test: "2019-10-19T22:15"}
    horizon: 12
    faults: *raw

largest-gba:
  description: Flow at 2,352 sensors in the Greater Bay Area, 2019
  credit: *largest_credit
  history: 12
  models: &large_graph_models [stid]  # the published graph networks hold N x N matrices
  protocol: {<<: *largest, data: {<<: *largest_data, readings: "dataset://largest/gba.parquet"}}

largest-gla:
  description: Flow at 3,834 sensors in Greater Los Angeles, 2019
  credit: *largest_credit
  history: 12
  models: *large_graph_models
  protocol: {<<: *largest, data: {<<: *largest_data, readings: "dataset://largest/gla.parquet"}}

largest-ca:
  description: Flow at 8,600 sensors in California, 2019
  credit: *largest_credit
  history: 12
  models: *large_graph_models
  protocol: {<<: *largest, data: {<<: *largest_data, readings: "dataset://largest/ca.parquet"}}

taxinyc:
  description: Hourly taxi flows on a 16 x 8 grid in New York, 2010 to 2014
  credit: NYC TLC; Fiorini et al., 2021
  models: &grid_models [stresnet, st3dnet, convlstm]
  protocol:
    data:
      readings:
        - dataset://taxinyc/NYC10_Taxi_M16x8_T60_InOut.h5
        - dataset://taxinyc/NYC11_Taxi_M16x8_T60_InOut.h5
        - dataset://taxinyc/NYC12_Taxi_M16x8_T60_InOut.h5
        - dataset://taxinyc/NYC13_Taxi_M16x8_T60_InOut.h5
        - dataset://taxinyc/NYC14_Taxi_M16x8_T60_InOut.h5
      holidays: dataset://taxinyc/NY_Holiday.txt
      duplicates: sum  # these files repeat some hours, each time with a part of its trips
    split: {validation: 28d, test: 28d}
    horizon: 1
    faults: *raw

taxibj:
  description: Half-hourly taxi flows on a 32 x 32 grid in Beijing, four spans from 2013 to 2016
  credit: Zhang, Zheng and Qi, 2017
  models: *grid_models
  protocol:
    data:
      readings:
        - dataset://taxibj/BJ13_M32x32_T30_InOut.h5
        - dataset://taxibj/BJ14_M32x32_T30_InOut.h5
        - dataset://taxibj/BJ15_M32x32_T30_InOut.h5
        - dataset://taxibj/BJ16_M32x32_T30_InOut.h5
      holidays: dataset://taxibj/BJ_Holiday.txt
      weather: dataset://taxibj/BJ_Meteorology.h5
    split: {validation: 0.1, test: 28d}
    horizon: 1
    faults: *raw

bikenyc:
  description: Hourly bike trips on a 16 x 8 grid in New York, April to September 2014
  credit: Zhang, Zheng and Qi, 2017
  models: *grid_models
  protocol:
    data:
      readings: dataset://bikenyc/NYC14_M16x8_T60_NewEnd.h5
      channels: [new, end]
    split: {validation: 10d, test: 10d}
    horizon: 1
    faults: *raw

# GIFT-Eval's short task on m_dense/H (Aksu et al., 2024). The test span is that of its 20 windows.
madrid:
  description: Hourly traffic at 30 sensors in Madrid, 2018 and 2019
  credit: de Medrano and Aznarte, 2020
  models: [mixer, stid, var]
  protocol:
    data:
      readings: dataset://madrid/flows.npy
      start: 2018-01-01
      interval: 1h
    split: {test: 40d}
    horizon: 48
    backtest: {windows: 20}
    faults: *raw

# The test span is ResLSTM's: the last 355 steps with readings.
beijing-subway:
  description: Entries at 276 Beijing subway stations, on 25 weekdays
  credit: Zhang et al., 2020
  models: [mixer, stid, gwnet]
  protocol:
    data:
      readings: dataset://beijing-subway/flows.npy
      graph: dataset://beijing-subway/adjacency.csv
      channels: [inflow, outflow]
      target: inflow
      start: "2016-02-29T05:00"  # from the paper; the files have no dates
      interval: 15min
    split: {validation: 0.1, test: "2016-03-28T06:15"}
    horizon: 1
    faults: *raw
