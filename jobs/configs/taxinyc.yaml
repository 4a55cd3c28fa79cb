# ST-ResNet with default settings on TaxiNYC: hourly taxi flows on a 16 x 8 grid, 2010 to 2014 (NYC TLC;
# Fiorini et al., 2021). Put its files into the directory taxi-nyc, or remove both paths to download them.
name: taxinyc
data:
  dataset: taxinyc
  readings: taxi-nyc/NYC*_Taxi_M16x8_T60_InOut.h5
  holidays: taxi-nyc/NY_Holiday.txt
faults: {enabled: true}
model: {kind: stresnet}
