"""Link prediction on a changing graph, by scoring pairs and never all `N × N` of them."""

from pyg_st_ext.links.autoencoder import DyGrAutoencoder
from pyg_st_ext.links.metrics import link_scores
from pyg_st_ext.links.pairs import is_edge, labelled_pairs, sample_non_edges
from pyg_st_ext.links.predictors import EvolveGCNLinks, GCLSTMLinks, LinkModel

__all__ = [
    "DyGrAutoencoder",
    "EvolveGCNLinks",
    "GCLSTMLinks",
    "LinkModel",
    "is_edge",
    "labelled_pairs",
    "link_scores",
    "sample_non_edges",
]
