# The files of the named data sets, by their path in the cache. catalogue.py has the schema.

# Downloads. Each checksum was computed from the file at the commit in its URL.
pems03/PEMS03.npz:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS03/PEMS03.npz
  checksum: sha256:34859517425eded66a0014db63de54b95d0428c38890741a1710ed4d3b043de8
pems03/PEMS03.csv:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS03/PEMS03.csv
  checksum: sha256:b978bc1fee8172ac0bb02e6478f0376b68d172ee88c0c3121c60241e42c89fc6
pems03/PEMS03.txt:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS03/PEMS03.txt
  checksum: sha256:553bd79618c1e7eb195b467b5a3114d44c5adb43f7ab8b19789fd9dfaa43c439

pems04/PEMS04.npz:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS04/PEMS04.npz
  checksum: sha256:95a3c9b720fffdb85f0330d09bfab41b0b3cad0ca86c0d7d5f3accacb4ac999a
pems04/PEMS04.csv:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS04/PEMS04.csv
  checksum: sha256:68ffaa80447eb34428a9999dc28363c61406ec0fd714686d0582d2386ac6f5f7

pems07/PEMS07.npz:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS07/PEMS07.npz
  checksum: sha256:a07887e610aa986276209bc9384d14ed7858fdcad1ded67f53dca19eb828600b
pems07/PEMS07.csv:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS07/PEMS07.csv
  checksum: sha256:f7d127ebf976f1e2d93dc7d7275cef6d8c4c1828c7c8bfbaf3ee1254491314f1

pems08/PEMS08.npz:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS08/PEMS08.npz
  checksum: sha256:e1d03ce74e9fb79149e6e7c37c680214822c4a285baa2f42278cacabcd25c075
pems08/PEMS08.csv:
  url: https://raw.githubusercontent.com/guoshnBJTU/ASTGNN/9c2e19b98c4cedf1f35214d8789685b6381b3aad/data/PEMS08/PEMS08.csv
  checksum: sha256:859d68e7583ed4e6016588eaaca494d3ece286dae361614c5c1833017f87eaa7

metr-la/metr-la.h5:
  url: https://raw.githubusercontent.com/deepkashiwa20/DL-Traff-Graph/ccc038aeef05ffd43fab42e0752c8f94b90163a7/METRLA/metr-la.h5
  checksum: sha256:64784b76d6fb8ec9bff4b6decafb354da2bb37840468fdccee5044e511277c05
metr-la/adj_mx.pkl:
  url: https://raw.githubusercontent.com/liyaguang/DCRNN/602afd9d767d3aa1c9b3eac51710d6aeee12c227/data/sensor_graph/adj_mx.pkl
  checksum: sha256:a35687c6e15aa228dc45027b0ed2a0ea0f4ec78f573deb992c595092d12f61b3
metr-la/graph_sensor_locations.csv:
  url: https://raw.githubusercontent.com/liyaguang/DCRNN/602afd9d767d3aa1c9b3eac51710d6aeee12c227/data/sensor_graph/graph_sensor_locations.csv
  checksum: sha256:eb8ea96e07358b45d0e4ba3b89c2673fa20c54af50150249e627389e749ade6f

pems-bay/pems-bay.zip:
  url: https://raw.githubusercontent.com/deepkashiwa20/DL-Traff-Graph/ccc038aeef05ffd43fab42e0752c8f94b90163a7/PEMSBAY/pems-bay.zip
  checksum: sha256:607abe5f981e214a6af097372b9dbbd2edbc07913be5a0bfd23ffdffb1f6217c
pems-bay/adj_mx_bay.pkl:
  url: https://raw.githubusercontent.com/liyaguang/DCRNN/602afd9d767d3aa1c9b3eac51710d6aeee12c227/data/sensor_graph/adj_mx_bay.pkl
  checksum: sha256:116275f5704d0d492018e14c047f7ae5004385b450aa907f88424055a4a97370
pems-bay/graph_sensor_locations_bay.csv:
  url: https://raw.githubusercontent.com/liyaguang/DCRNN/602afd9d767d3aa1c9b3eac51710d6aeee12c227/data/sensor_graph/graph_sensor_locations_bay.csv
  checksum: sha256:276ee01059610774d4e59572507f7e32eaac21f1f5882fcd9e3d7d426a4b7a6c

taxinyc/NYC10_Taxi_M16x8_T60_InOut.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NYC10_Taxi_M16x8_T60_InOut.h5
  checksum: sha256:09485eea7727b90273e6f4cbd9e9e18549034081eadf8d601abaa494297b8ce4
taxinyc/NYC11_Taxi_M16x8_T60_InOut.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NYC11_Taxi_M16x8_T60_InOut.h5
  checksum: sha256:72660bb87f4e7e0035a116d59102dadeb1b328aa95c84d383a6a15b896d9e351
taxinyc/NYC12_Taxi_M16x8_T60_InOut.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NYC12_Taxi_M16x8_T60_InOut.h5
  checksum: sha256:5b95d03f44bd07b9102431e74ee293db78048886a2d773e6c3d3b99c7c275fe9
taxinyc/NYC13_Taxi_M16x8_T60_InOut.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NYC13_Taxi_M16x8_T60_InOut.h5
  checksum: sha256:fbb84edbeb378e7f8067bead7ede8747cf8b9e1f708c03be222f767f3ae79dc2
taxinyc/NYC14_Taxi_M16x8_T60_InOut.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NYC14_Taxi_M16x8_T60_InOut.h5
  checksum: sha256:112585137947375db1e0a7733724c0604e3774eaf8c894cdb1abe867c3b22039
taxinyc/NY_Holiday.txt:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiNYC/NY_Holiday.txt
  checksum: sha256:2133c7c1febb111e5a6a6718989d26f621a2550ff3e10657e0b9119dcfdf1cb8

madrid/sp_data.csv:
  url: https://raw.githubusercontent.com/rdemedrano/crann_traffic/67fbab8f702bd273a6054361fe6ca873c8450748/data/sp_data.csv
  checksum: sha256:f1e473c3387347cb44b9500d75d970892258e252d1acfc8fffb7d166580ae2ac

beijing-subway/in_15min.csv:
  url: https://raw.githubusercontent.com/JinleiZhangBJTU/ResNet-LSTM-GCN/78b257bb362d1d0b48bce6fda6250ed67b2e8381/data/inflowdata/in_15min.csv
  checksum: sha256:f4dd5329fddb7bb6ccca823092d4b5672dfc434f4f682ec2c64970a0f795a3e8
beijing-subway/out_15min.csv:
  url: https://raw.githubusercontent.com/JinleiZhangBJTU/ResNet-LSTM-GCN/78b257bb362d1d0b48bce6fda6250ed67b2e8381/data/outflowdata/out_15min.csv
  checksum: sha256:601fdd9f314924e1cbb61d9456453f5b392059293467ad3a9da67b4f0cfcea50
beijing-subway/adjacency.csv:
  url: https://raw.githubusercontent.com/JinleiZhangBJTU/ResNet-LSTM-GCN/78b257bb362d1d0b48bce6fda6250ed67b2e8381/adjacency.csv
  checksum: sha256:4f91efa682c91c56994554745ca9c5c82142c48a54022bcc916be48e56dbc2ad

taxibj/BJ_Meteorology.h5:
  url: https://raw.githubusercontent.com/UNIMIBInside/Smart-Mobility-Prediction/9c40c178ecbb7718d66eed35752ffc2d6bab6f48/data/TaxiBJ/BJ_Meteorology.h5
  checksum: sha256:1e8fda1fa660d07f7b628557792f41fe40e33fa05cafbc203ac7e64000f7370c
taxibj/BJ_Holiday.txt:
  url: https://raw.githubusercontent.com/amirkhango/DeepST/fa22ad1da5d1fdc9169698049f5e0fa24384decb/data/TaxiBJ/BJ_Holiday.txt
  checksum: sha256:8802a253b5215803ad109f4cf27ddcb2518d045997b71836e5c3256ad387396a

# Files without a direct link. The MD5 checksums are those of the md5sum.txt that comes with DeepST's
# files, as copied to pengzhangzhi/Benchmark-Traffic-flow-prediction- at 3d12d3e.
taxibj/BJ13_M32x32_T30_InOut.h5:
  page: &taxibj https://1drv.ms/f/s!Akh6N7xv3uVmhOhDKwx3bm5zpHkDOQ
  checksum: md5:24cec8a5310d4982ffcee43c7aa3ad70
taxibj/BJ14_M32x32_T30_InOut.h5:
  page: *taxibj
  checksum: md5:bfe5144413e950207cad50999b3910ab
taxibj/BJ15_M32x32_T30_InOut.h5:
  page: *taxibj
  checksum: md5:70fa80fcb4441f2df18d3dde246dc5fb
taxibj/BJ16_M32x32_T30_InOut.h5:
  page: *taxibj
  checksum: md5:6592f29581f0ed5fc930d2c7f40f8e6f

bikenyc/NYC14_M16x8_T60_NewEnd.h5:
  page: https://1drv.ms/f/s!Akh6N7xv3uVmhOhGxkRDfGTigqAyZw
  checksum: md5:461e58f5e14e33f279164ecc74b748b2

largest/ca_his_raw_2019.h5: &largest {page: "https://www.kaggle.com/datasets/liuxu77/largest"}
largest/ca_meta.csv: *largest
largest/ca_rn_adj.npy: *largest

# Files that a function of stforecast/ingest/datasets/conversions.py derives from those above.
pems-bay/pems-bay.h5: {conversion: extract_archive_member, inputs: [pems-bay/pems-bay.zip]}
madrid/flows.npy: {conversion: convert_text_matrix, inputs: [madrid/sp_data.csv]}
beijing-subway/flows.npy:
  conversion: convert_subway_flows
  inputs: [beijing-subway/in_15min.csv, beijing-subway/out_15min.csv]
largest/edges.parquet:
  conversion: convert_largest_graph
  inputs: [largest/ca_rn_adj.npy, largest/ca_meta.csv]
largest/sd.parquet: &region
  conversion: convert_largest_flows
  inputs: [largest/ca_his_raw_2019.h5, largest/ca_meta.csv]
  arguments: {districts: [11]}
largest/gba.parquet: {<<: *region, arguments: {districts: [4]}}
largest/gla.parquet: {<<: *region, arguments: {districts: [7, 8, 12]}}
largest/ca.parquet: {<<: *region, arguments: {districts: [3, 4, 5, 6, 7, 8, 10, 11, 12]}}
