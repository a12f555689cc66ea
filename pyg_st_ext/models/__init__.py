"""Whole forecasting models, one file per paper."""

from pyg_st_ext.models.agcrn import AGCRN
from pyg_st_ext.models.astgcn import ASTGCN, MSTGCN
from pyg_st_ext.models.base import ForecastModel
from pyg_st_ext.models.baselines import STID, DailyAverage, LastValue
from pyg_st_ext.models.ccrnn import CCRNN
from pyg_st_ext.models.dcrnn import DCRNN
from pyg_st_ext.models.dgcn import DGCN
from pyg_st_ext.models.dygrae import DyGrAE
from pyg_st_ext.models.evolvegcn import EvolveGCNH, EvolveGCNO
from pyg_st_ext.models.gclstm import GCLSTM
from pyg_st_ext.models.gcrn import GCRN, GConvGRU, GConvLSTM
from pyg_st_ext.models.history import History
from pyg_st_ext.models.pdformer import PDFormer
from pyg_st_ext.models.recurrent import RecurrentModel
from pyg_st_ext.models.registry import list_models, model_class, register_model
from pyg_st_ext.models.staeformer import STAEformer
from pyg_st_ext.models.stgcn import STGCN
from pyg_st_ext.models.stsgcn import STSGCN
from pyg_st_ext.models.tgcn import A3TGCN, TGCN

__all__ = [
    "A3TGCN",
    "AGCRN",
    "ASTGCN",
    "CCRNN",
    "DCRNN",
    "DGCN",
    "GCLSTM",
    "GCRN",
    "MSTGCN",
    "STGCN",
    "STID",
    "STSGCN",
    "TGCN",
    "DailyAverage",
    "DyGrAE",
    "EvolveGCNH",
    "EvolveGCNO",
    "ForecastModel",
    "GConvGRU",
    "GConvLSTM",
    "History",
    "LastValue",
    "PDFormer",
    "RecurrentModel",
    "STAEformer",
    "list_models",
    "model_class",
    "register_model",
]
