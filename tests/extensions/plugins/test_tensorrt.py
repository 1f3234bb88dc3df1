"""Nothing that TensorRT would refuse is delivered as usable in it."""

from pathlib import Path

import onnx
import pytest

import lowcast
from lowcast.extensions.plugins.toolchain import Toolchain
from tests.models import graph

TWO_GATHERS = """(float[n,6,4] x) => (float[n,k] y) { picked = Gather<axis=1>(x, rows)  shape = Shape(picked)
    batch = Gather(shape, first)  sizes = Concat<axis=0>(batch, rest)  y = Reshape(picked, sizes) }"""


def test_a_plugin_with_a_mask_is_for_onnx_runtime_only(cpu_only):
    model = graph("(float[n,4] x, float[n,4] z) => (bool[n,4] y) { y = Greater(x, z) }")
    result = lowcast.plugin(model, "out", ops="Greater")
    assert result.verdict == "pass" and result.tensorrt_status.startswith("not written")
    assert any("TensorRT cannot build" in note and "bool" in note for note in result.notes)
    assert not Path("out/tensorrt").exists()


def test_nodes_that_compute_shapes_are_passed_over(cpu_only):
    result = lowcast.plugin(graph(TWO_GATHERS, rows=[0, 2], first=[0], rest=[-1]), "out", ops="Gather")
    assert [each.nodes for each in result.plugins] == [("picked_Gather",)]
    assert any("'batch_Gather'" in note for note in result.notes)
    assert [node.op_type for node in onnx.load(result.model).graph.node].count("Gather") == 1
    assert Path("out/tensorrt/kernels.h").exists()


def test_a_named_node_that_computes_a_shape_is_for_onnx_runtime_only(cpu_only):
    result = lowcast.plugin(graph(TWO_GATHERS, rows=[0, 2], first=[0], rest=[-1]), "out", nodes="batch_Gather")
    assert any("cannot compute shapes" in note for note in result.notes) and not Path("out/tensorrt").exists()


@pytest.mark.parametrize("name", ["ScaledTanh", "TRT_Scale"])
def test_a_name_that_the_parser_owns_is_refused(cpu_only, name):
    model = graph("(float[n,4] x) => (float[n,4] y) { y = Tanh(x) }")
    with pytest.raises(lowcast.InputError, match="its own op"):
        lowcast.plugin(model, "out", ops="Tanh", names={"Tanh": name})


def test_headers_without_the_third_plugin_interface_do_not_count(tools, tmp_path, monkeypatch):
    (tmp_path / "NvInferRuntime.h").write_text("class IPluginV2DynamicExt;")
    with pytest.raises(lowcast.InputError, match="TensorRT 10 or later"):
        Toolchain.find(None, tmp_path)
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    assert Toolchain.find(None, None).tensorrt != tmp_path
    (tmp_path / "NvInferRuntime.h").write_text("class IPluginV3OneBuild;")
    assert Toolchain.find(None, None).tensorrt == tmp_path
