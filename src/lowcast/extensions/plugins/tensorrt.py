"""What TensorRT would refuse of a plugin, or would silently take for something else."""

from collections.abc import Sequence

import onnx_ir as ir

from lowcast.extensions.plugins.groups import Group, shape_nodes
from lowcast.extensions.plugins.spec import Spec

_TYPES = ("float16", "float32", "int32", "int64")
"""IPluginV3 supports neither bool nor uint8, and takes int8 for a quantised float. TensorRT lacks the other types."""
_PARSERS_OWN = {"FallbackPluginImporter", "ImageScaler", "LocalFunctionImporter", "ParametricSoftplus", "ScaledTanh"}


def is_parsers_name(name: str) -> bool:
    """Whether TensorRT's ONNX parser has an importer of that name, which it would prefer in any domain."""
    return name in _PARSERS_OWN or name.startswith("TRT_")


def objection(graph: ir.Graph, spec: Spec, groups: Sequence[Group]) -> str | None:
    """Why TensorRT could not build an engine with this plugin in place of these groups, if there is a reason."""
    for port in (*spec.inputs, *spec.outputs):
        if port.dtype.name not in _TYPES:
            return f"TensorRT's plugins cannot take or give {port.dtype.name}"
    for_shapes = shape_nodes(graph)
    for value in (value for group in groups for value in group.outputs):
        if value.producer() in for_shapes:
            return f"a shape depends on '{value.name}', and TensorRT's plugins cannot compute shapes"
    return None
