"""A config's quantisation settings, in lowcast's terms."""

from dataclasses import replace

import onnx_ir as ir

from lowcast.extensions.pulsar2.fused import fused_layers
from lowcast.extensions.pulsar2.layers import LayerTypes, layer_types
from lowcast.extensions.pulsar2.schema import CHIPS, NPU_MODES, Config
from lowcast.lowering.request import Recipe
from lowcast.runtime.emulator import Emulator
from lowcast.targets import Target, load_target
from lowcast.targets.resolver import ComputeTypeResolver

LADDER = "int8"
"""Pulsar2 starts every layer in 8 bits."""


def emulator_of(config: Config) -> Emulator:
    """All of the vendor's chips quantise alike."""
    npu = load_target("npu")
    integer_bias = config.quant.conv_bias_data_type == "S32"
    target = replace(npu, quantisation=replace(npu.quantisation, integer_bias=integer_bias, converts_inputs=True))
    return Emulator(target, ComputeTypeResolver(target))


def hardware_notes(config: Config) -> list[str]:
    """Return a note on a chip or an NPU mode that the manual does not list. An enum may be given by its number."""
    notes = []
    for field, known in (("target_hardware", CHIPS), ("npu_mode", NPU_MODES)):
        word = getattr(config, field)
        if word and not word.isdecimal() and word.upper() not in known:
            notes.append(
                f"{field} '{word}' is not in Pulsar2's manual. That changes nothing here, since every chip and mode "
                "is quantised for alike."
            )
    return notes


def recipe_of(config: Config, *, has_data: bool, has_tolerance: bool) -> tuple[Recipe, list[str]]:
    """Return the nearest of our methods to those that the config switches on, and notes that say which.

    A tolerance switches the better rounding of weights on too, since no wider integer type would make up for it.
    """
    quant = config.quant
    notes = []
    rounds = quant.enable_adaround or quant.enable_brecq
    refines = quant.enable_lsq or quant.enable_easy_quant
    if not has_data and (rounds or refines or quant.enable_smooth_quant):
        notes.append("Without calibration data, the switches for smoothing and rounding have no effect.")
        rounds = refines = False
    if rounds:
        notes.append("For AdaRound and BRECQ, weights are rounded with error feedback and biases are corrected.")
    elif has_data and has_tolerance:
        notes.append("To meet the tolerance, weights are rounded with error feedback, as enable_adaround would ask.")
        rounds = True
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
    folds = not config.onnx_opt.disable_onnx_optimization
    return Recipe(method, frozenset(skipped), folds_batch_norms=folds, smooths_with_wide_ops=True), notes


def layer_types_of(model: ir.Model, config: Config, target: Target) -> LayerTypes:
    layers = fused_layers(model, target, folds_batch_norms=not config.onnx_opt.disable_onnx_optimization)
    return layer_types(model, layers, config.quant.layer_configs)
