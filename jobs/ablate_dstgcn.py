"""DSTGCN's ablation study: the full model compared with the patent's four variants."""

from stforecast.cli.jobs import study_job

VARIANTS = {
    "DSTGCN-NS": {"model.spatial": False},
    "DSTGCN-NT": {"model.temporal": False},
    "DSTGCN-NDA": {"model.dynamic_graph": False},
    "DSTGCN-NG": {"model.gated_fusion": False},
}

if __name__ == "__main__":
    study_job(__doc__, "dstgcn", {"variants": VARIANTS}, yields_to_config=False)
