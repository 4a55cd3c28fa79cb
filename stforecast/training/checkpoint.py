"""A run's state after an epoch, and its checkpoint: one safetensors file."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from stforecast.errors import IncompatibleVersionError
from stforecast.storage.formats import JsonFormat, StoredMetadata

METADATA_KEY = "about/json"  # a tensor of UTF-8 bytes


@dataclass(frozen=True)
class EpochRecord:
    """The field names are stored in checkpoints, and are columns of the `epochs` table."""

    epoch: int  # from 1
    train_loss: float
    validation_mae: float
    validation_rmse: float
    samples: int
    seconds: float  # without validation


class CheckpointMetadata(StoredMetadata, frozen=True):
    history: list[EpochRecord]


CHECKPOINT_FORMAT = JsonFormat(
    version=1, remedy="Delete it to start over.", metadata_type=CheckpointMetadata
)


@dataclass
class TrainingState:
    """All that an exact resume needs.

    Shuffling, dropout and the learning rate are functions of the seed and the epoch number.
    """

    model: nn.Module
    optimiser: torch.optim.Optimizer
    metric: str  # mae or rmse, which selects the best epoch
    history: list[EpochRecord] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_epoch(self) -> EpochRecord:
        return min(self.history, key=self.get_score)

    def get_score(self, epoch: EpochRecord) -> float:
        return getattr(epoch, f"validation_{self.metric}")

    def add_epoch(self, epoch: EpochRecord) -> None:
        self.history.append(epoch)
        if self.best_epoch is epoch:
            self.best_weights = {key: t.clone() for key, t in self.model.state_dict().items()}

    def serialise_checkpoint(self) -> bytes:
        metadata = CHECKPOINT_FORMAT.serialise_metadata(CheckpointMetadata(history=self.history))
        groups = {
            "latest": self.model.state_dict(),
            "best": self.best_weights,
            **self.optimiser.state_dict()["state"],  # by parameter index
        }
        tensors = {f"{name}/{key}": t for name, group in groups.items() for key, t in group.items()}
        tensors[METADATA_KEY] = torch.tensor(list(metadata), dtype=torch.uint8)
        return safetensors.torch.save(tensors)

    def load_checkpoint(self, content: bytes, path: str) -> None:
        """Restore the state from the `content` of the file `path`.

        Raises:
            IncompatibleVersionError: A newer release, or a different model, wrote the file.
            CorruptFileError: The file is not a checkpoint.
        """
        with CHECKPOINT_FORMAT.translate_parse_errors(path, safetensors.SafetensorError, KeyError):
            tensors = safetensors.torch.load(content)
            metadata = bytes(tensors.pop(METADATA_KEY).tolist())
        self.history = CHECKPOINT_FORMAT.parse_metadata(metadata, path).history
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, tensor in tensors.items():
            group, key = name.split("/")
            groups[group][key] = tensor.clone()
        self.best_weights = groups.pop("best")
        try:
            self.model.load_state_dict(groups.pop("latest"))
        except RuntimeError as error:
            raise IncompatibleVersionError(
                path,
                f"{path} was written by a different version of this model ({error}). Resume with "
                f"that version. {CHECKPOINT_FORMAT.remedy}",
            ) from error
        moments = {int(index): state for index, state in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
