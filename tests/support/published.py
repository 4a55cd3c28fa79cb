"""Small settings of the published networks, which keep every kind of layer."""

from stforecast.models.registry import BUILT_IN_MODELS
from tests.support.chronos import get_small_chronos_fields

SMALL_FIELDS = {
    "gwnet": {"history": 4, "width": 8, "blocks": 1},
    "mtgnn": {"history": 4, "width": 8, "layers": 1, "neighbours": 3},
    "agcrn": {"history": 3, "width": 8},
    "staeformer": {"history": 3, "feature_width": 2, "embedding_width": 6, "layers": 1},
    "dcrnn": {"history": 3, "width": 8},
    "dgcrn": {"history": 3, "width": 8, "hyper_width": 4},
    "stjgcn": {"width": 8, "dilations": (1, 2)},
    "dmstgcn": {"history": 4, "width": 8, "blocks": 2, "embedding_width": 4},
    "astgnn": {"history": 4, "width": 8, "heads": 2, "layers": 1},
    "stmetanet": {"history": 3, "width": 8},
    "convlstm": {"history": 3, "widths": (4, 4)},
    "st3dnet": {"width": 8, "units": 1, "weeks": 1},
}


def build_small_settings(kind, **overrides):
    """Return small settings of a published or pretrained network, or the defaults of another kind.

    Overrides that `kind` lacks are ignored.
    """
    settings_type = BUILT_IN_MODELS[kind]
    known = {key: value for key, value in overrides.items() if key in settings_type.model_fields}
    fields = get_small_chronos_fields() if kind == "chronos" else SMALL_FIELDS.get(kind, {})
    return settings_type(**fields | known)
