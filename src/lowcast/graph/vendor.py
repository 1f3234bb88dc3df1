"""What lowcast knows of the fused ops that ONNX Runtime defines and that its optimisers write into models.

Their types come from the runtime's own schemas. A schema does not say what an op computes, so `FUSED` adds that for
each op that multiplies matrices or holds weights. All other vendor ops, such as the norms and the activations, are
light, and their schemas say all that lowering needs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import onnx_ir as ir

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class FusedOp:
    like: Literal["MatMul", "Gemm", "Conv", "LSTM", "Attention", "Gather"]
    """The standard op at its heart."""
    weights: int | None = None
    """The input that holds its weights."""
    scales: int | None = None
    """The input that holds the scales of its weights, if those are quantised already."""
    mask: int | None = None
    """The input that it adds to attention's scores."""
    rounds_activations: bool = False
    """Whether it is an integer kernel, whose floats are only what goes in and comes out."""


FUSED = {
    "Attention": FusedOp("Attention", weights=1, mask=5),
    "PackedAttention": FusedOp("Attention", weights=1, mask=5),
    "QAttention": FusedOp("Attention", weights=1, scales=4, rounds_activations=True),
    "MultiHeadAttention": FusedOp("Attention", mask=5),
    "PackedMultiHeadAttention": FusedOp("Attention", mask=6),
    "DecoderMaskedMultiHeadAttention": FusedOp("Attention", mask=4),
    "GroupQueryAttention": FusedOp("Attention", mask=10),
    "SparseAttention": FusedOp("Attention"),
    "FusedMatMul": FusedOp("MatMul", weights=1),
    "TransposeMatMul": FusedOp("MatMul", weights=1),
    "GemmFastGelu": FusedOp("MatMul", weights=1),
    "MatMulNBits": FusedOp("MatMul", weights=1, scales=2),
    "MatMulBnb4": FusedOp("MatMul", weights=1, scales=2),
    "DynamicQuantizeMatMul": FusedOp("MatMul", weights=1, scales=2, rounds_activations=True),
    "MatMulIntegerToFloat": FusedOp("MatMul", weights=1, scales=3, rounds_activations=True),
    "FusedGemm": FusedOp("Gemm", weights=1),
    "QGemm": FusedOp("Gemm", weights=3, scales=4, rounds_activations=True),
    "FusedConv": FusedOp("Conv", weights=1),
    "DynamicQuantizeLSTM": FusedOp("LSTM", weights=1, scales=8, rounds_activations=True),
    "EmbedLayerNormalization": FusedOp("Gather", weights=2),
    "GatherBlockQuantized": FusedOp("Gather", weights=0, scales=2),
}
"""By op type, within the domain com.microsoft."""


def fused_op(node: ir.Node) -> FusedOp | None:
    return FUSED.get(node.op_type) if node.domain == MICROSOFT else None


@cache
def vendor_schemas() -> dict[tuple[str, str], Any]:
    """Return the schemas of the ops that ONNX Runtime knows, by domain and op type."""
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    # Not every build exports its schemas.
    schemas: list[Any] = getattr(runtime, "get_all_operator_schema", list)()
    return {(schema.domain, schema.name): schema for schema in schemas}
