"""A config's quantisation settings, in lowcast's terms."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.extensions.pulsar2.layers import layer_pins
from lowcast.extensions.pulsar2.schema import Config
from lowcast.formats.precisions import LADDERS
from lowcast.graph.walk import name_of
from lowcast.lowering.pins import Pins
from lowcast.lowering.request import Recipe
from lowcast.passes.batchnorm import can_fold
from lowcast.passes.placement import came_quantised, quantisable_nodes
from lowcast.passes.tidy import tidy
from lowcast.runtime.emulator import Emulator
from lowcast.targets import Target, load_target
from lowcast.targets.resolver import ComputeTypeResolver

LADDER = "int8"
"""Pulsar2 starts every layer in 8 bits."""


def emulator_of(config: Config) -> Emulator:
    """All of the vendor's chips quantise alike."""
    npu = load_target("npu")
    target = replace(
        npu, quantisation=replace(npu.quantisation, integer_bias=config.quant.conv_bias_data_type == "S32")
    )
    return Emulator(target, ComputeTypeResolver(target))


def recipe_of(config: Config) -> tuple[Recipe, list[str]]:
    """Return the nearest of our methods to those that the config switches on, and notes that say which."""
    quant = config.quant
    notes = []
    rounds = quant.enable_adaround or quant.enable_brecq
    refines = quant.enable_lsq or quant.enable_easy_quant
    if not quant.input_configs and (rounds or refines or quant.enable_smooth_quant):
        notes.append("Without calibration data, the switches for smoothing and rounding have no effect.")
        rounds = refines = False
    if rounds:
        notes.append("For AdaRound and BRECQ, weights are rounded with error feedback and biases are corrected.")
    if refines:
        notes.append("For LSQ and EasyQuant, ranges are chosen by MSE and refined by the error at the outputs.")
    wanted = {
        "smoothing": quant.enable_smooth_quant,
        "feedback": rounds,
        "bias-correction": rounds,
        "refinement": refines,
    }
    skipped = [step for step, on in wanted.items() if not on]
    method = "mse" if refines else quant.calibration_method.lower()
    return Recipe(method, frozenset(skipped), folds_batch_norms=not config.onnx_opt.disable_onnx_optimization), notes


def pins_of(model: ir.Model, config: Config, target: Target) -> Pins:
    if config.quant.layer_configs and not config.quant.input_configs:
        return Pins(notes=("Without calibration data no layer can take another type, so layer_configs has no effect.",))
    model = model.clone()
    tidy(model)
    nodes = [
        node
        for node in quantisable_nodes(model.graph, LADDERS[LADDER].start, target.quantisation)
        if not came_quantised(node)
    ]
    eligible = {name_of(node) for node in nodes if config.onnx_opt.disable_onnx_optimization or not can_fold(node)}
    return layer_pins(model, config.quant.layer_configs, eligible)
