"""Print the training samples per second of Torch Spatiotemporal's Graph WaveNet at its defaults.

A preloaded batch and a minimal loop favour the peer. The batch size is stforecast's default.
"""

import sys
import time

import numpy as np
import torch
from tsl.nn.models import GraphWaveNetModel

WINDOW_STEPS, BATCH_SIZE, TIMED_BATCHES = 12, 16, 10

panel = np.load(sys.argv[1])
readings, graph = torch.tensor(panel["readings"]), torch.tensor(panel["graph"])
readings = (readings - readings.mean()) / readings.std()
windows = readings.unfold(0, 2 * WINDOW_STEPS, 1)[:BATCH_SIZE].mT[..., None].contiguous()
edges = graph.nonzero().T
model = GraphWaveNetModel(input_size=1, output_size=1, horizon=WINDOW_STEPS, n_nodes=len(graph))
optimiser = torch.optim.Adam(model.parameters())

end_times = []
for _ in range(2 + TIMED_BATCHES):
    forecast = model(windows[:, :WINDOW_STEPS], edges, graph[edges[0], edges[1]])
    (forecast - windows[:, WINDOW_STEPS:]).abs().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    end_times.append(time.perf_counter())
print(TIMED_BATCHES * BATCH_SIZE / (end_times[-1] - end_times[1]))
