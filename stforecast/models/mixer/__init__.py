"""The mixer: DSTGCN's mixing across locations, applied to ST-ResNet's daily and weekly lags.

Each location is embedded as one vector, from its recent readings and from analogues: earlier days
that are similar to the current one. Residual blocks mix the vectors, and a linear head forecasts
all steps at once. Hidden states are [N, B, D]. For a long horizon that network is the encoder, and
a decoder forecasts each step from the same time on earlier days, weeks and years.
"""

from stforecast.models.mixer.network import Mixer
from stforecast.models.mixer.settings import MixerSettings

__all__ = ["Mixer", "MixerSettings"]
