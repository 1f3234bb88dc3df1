"""The ops that TVM lacks, gets wrong, or gives no parallel form with an open batch, as TVM tensor expressions."""

from collections.abc import Callable
from typing import Any

from lowcast.extensions.plugins.generate.definitions import elementwise, indexing, lines, products, resize, signals

DEFINITIONS: dict[str, Callable[..., Any]] = {
    "ArgMax": lines.arg_max,
    "ArgMin": lines.arg_min,
    "BitCast": elementwise.bit_cast,
    "CenterCropPad": indexing.center_crop_pad,
    "Col2Im": products.col2im,
    "ConvInteger": products.conv_integer,
    "CumProd": lines.cum_prod,
    "CumSum": lines.cum_sum,
    "DFT": signals.dft,
    "DeformConv": products.deform_conv,
    "Det": lines.det,
    "Expm1": elementwise.expm1,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "IsInf": elementwise.is_inf,
    "Log1p": elementwise.log1p,
    "LogCumSumExp": lines.log_cum_sum_exp,
    "LpNormalization": lines.lp_normalization,
    "Mish": elementwise.mish,
    "OneHot": indexing.one_hot,
    "QLinearConv": products.qlinear_conv,
    "QLinearMatMul": products.qlinear_matmul,
    "Resize": resize.resize,
    "ReverseSequence": indexing.reverse_sequence,
    "STFT": signals.stft,
    "Scatter": indexing.scatter_elements,
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_nd,
    "Softplus": elementwise.softplus,
    "TensorScatter": indexing.tensor_scatter,
    "TopK": lines.top_k,
}
"""Each takes the node's attributes and then its operands: tensors, or Python values for those in `groups.SETTINGS`."""
