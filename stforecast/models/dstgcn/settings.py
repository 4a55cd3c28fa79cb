"""DSTGCN's settings."""

from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from stforecast.data.batches import Task
from stforecast.data.node_vectors import Node2VecSettings, load_node_vectors
from stforecast.data.panel import Panel
from stforecast.errors import UserError
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.dstgcn.network import DSTGCN
from stforecast.storage.array_cache import ArrayCache

MAX_AUTO_DENSE_LOCATIONS = 400  # above it, the dense gate's O(N³) is over a fifth of the FLOPs
MAX_DENSE_LOCATIONS = 2_000


class DSTGCNSettings(ModelSettings):
    kind: Literal["dstgcn"] = "dstgcn"
    history: PositiveInt = 12
    heads: PositiveInt = 8
    temperature: PositiveFloat = 0.1  # of the similarity graph's softmax
    node2vec: Node2VecSettings = Node2VecSettings()
    form: Literal["auto", "dense", "sparse"] = "auto"
    nearest: PositiveInt = 16  # sparse form: similarity edges per node, in addition to road edges

    # The patent's four hyperparameters.
    width: PositiveInt = Field(64, validate_default=True)
    layers: PositiveInt = 1
    activation: Literal["relu", "gelu", "tanh", "sigmoid"] = "relu"
    similarity: Literal["cosine", "pearson", "euclidean"] = "cosine"

    # The patent's four ablations.
    spatial: bool = True
    temporal: bool = True
    dynamic_graph: bool = True
    gated_fusion: bool = True

    self_term: bool = True  # separate weights for a node's own input in both graph convolutions

    # Two additions to the patent.
    recency_bias: bool = True
    predict_change: bool = True

    model_version: ClassVar[int] = 2
    needs_graph: ClassVar[bool] = True
    stored_defaults: ClassVar[dict[str, Any]] = {"self_term": False}
    training_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 10,
        "batch_size": 16,
        "optimiser": "muon",
        "learning_rate": 0.01,
        "weight_decay": 0.05,
        "compile": "auto",
    }

    @field_validator("width")
    @classmethod
    def _validate_width(cls, width: int, info: ValidationInfo) -> int:
        if width % (heads := info.data.get("heads", 1)):
            raise ValueError(f"{width} is not a multiple of model.heads ({heads}); change either")
        return width

    @field_validator("temporal")
    @classmethod
    def _validate_branches(cls, temporal: bool, info: ValidationInfo) -> bool:
        if not (temporal or info.data.get("spatial", True)):
            raise ValueError("model.spatial is false too; keep at least one branch")
        return temporal

    def is_sparse(self, location_count: int) -> bool:
        """Return whether `form` resolves to the sparse form for `location_count` locations."""
        if self.form == "auto":
            return location_count > MAX_AUTO_DENSE_LOCATIONS
        return self.form == "sparse"

    def build_model(self, task: Task) -> Forecaster:
        return DSTGCN(self, task)

    def validate_panel(self, panel: Panel) -> None:
        super().validate_panel(panel)
        if self.form == "dense" and len(panel.locations) > MAX_DENSE_LOCATIONS:
            raise UserError(
                f"model.form: dense supports at most {MAX_DENSE_LOCATIONS:,} locations, and the "
                f"data has {len(panel.locations):,}. Use auto."
            )

    def warm_cache(self, panel: Panel, cache: ArrayCache) -> None:
        assert panel.graph
        load_node_vectors(cache, panel.graph, self.node2vec)
