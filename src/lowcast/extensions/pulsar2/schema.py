"""Every field of a config for `pulsar2 build`, with the vendor's own names and defaults.

Each dataclass is one table of the config, and `Config` is the whole. A field that has no effect here says why.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from lowcast.extensions.pulsar2.protobuf import Enum, Integer, Message, Number, Repeated, Struct, Text

EVERY_TENSOR = "DEFAULT"
"""The tensor_name of an entry for all the tensors that no other entry names."""

CHIPS = ("AX650", "AX620E", "M76H", "AX615", "AX637", "AX8860", "M57")
NPU_MODES = ("NPU1", "NPU2", "NPU3", "NPU4")
"""Those that the manual lists. The toolchain knows more, so any other is accepted with a note."""

CALIBRATION_SIZE = 32

_COMPILER = "it steers the vendor's compiler"
_PRIVATE = "it steers a pass that only the vendor's quantiser has"
_TRAINING = "lowcast rounds weights in one pass on the CPU, without training"
_SEARCHED = "lowcast picks the smoothing of each layer by measuring"


@dataclass(frozen=True)
class Idle:
    """Marks a field that is accepted but has no effect here."""

    why: str


_TYPES = Enum(("", "U8", "S8", "U16", "S16", "U32", "S32", "U64", "S64", "FP16", "FP32"))
_COLOURS = Enum(("AutoColorSpace", "GRAY", "BGR", "RGB", "RGBA", "", "YUV420SP", "YVU420SP", "YUYV422", "UYVY422"))
_LayerType = Literal["U8", "S8", "U16", "S16", "FP32"]
_TensorType = Literal[_LayerType, "U32", "S32", "U64", "S64", "FP16"]
_AnyType = Literal[_TensorType, "BF16", "NVFP4"]
Layout = Annotated[Literal["NCHW", "NHWC"], Enum(("", "NHWC", "NCHW"))]
Colours = Literal["AutoColorSpace", "BGR", "RGB", "GRAY"]
Planes = Literal["YUV420SP", "YVU420SP", "YUYV422", "UYVY422"]


@dataclass(frozen=True)
class OnnxOpt(Message):
    disable_onnx_optimization: bool = False
    model_check: bool = False
    enable_onnxsim: Annotated[bool, Idle("lowcast makes only its own exact simplifications")] = False
    disable_transformation_check: Annotated[bool, Idle("model_check covers all the passes at once")] = False
    save_tensors_data: Annotated[bool, Idle("samples are always kept on disk")] = False


@dataclass(frozen=True)
class InputConfig(Message):
    tensor_name: Text
    calibration_dataset: Text
    calibration_format: Annotated[Literal["Image", "Numpy", "Binary", "NumpyObject"], Enum()] = "Image"
    calibration_size: Integer = CALIBRATION_SIZE
    """A negative size means every file. Protobuf cannot tell 0 from a field that is left out."""
    calibration_mean: Repeated[Number] = ()
    calibration_std: Repeated[Number] = ()


@dataclass(frozen=True)
class LayerConfig(Message):
    layer_name: Text = ""
    layer_names: Repeated[Text] = ()
    op_type: Text = ""
    op_types: Repeated[Text] = ()
    start_tensor_names: Repeated[Text] = ()
    end_tensor_names: Repeated[Text] = ()
    data_type: Annotated[_LayerType, _TYPES] = "U8"
    weight_data_type: Annotated[_AnyType, _TYPES] = "S8"
    output_data_type: Annotated[Literal["", _LayerType], _TYPES] = ""
    """By default the same as data_type."""


@dataclass(frozen=True)
class Quant(Message):
    input_configs: Repeated[InputConfig] = ()
    layer_configs: Repeated[LayerConfig] = ()
    calibration_method: Annotated[Literal["MinMax", "Percentile", "MSE", "KL"], Enum()] = "MinMax"
    precision_analysis: bool = False
    precision_analysis_method: Annotated[Literal["PerLayer", "EndToEnd"], Enum()] = "PerLayer"
    precision_analysis_mode: Annotated[Literal["Reference", "NPUBackend"], Enum()] = "Reference"
    input_sample_dir: Text = ""
    conv_bias_data_type: Annotated[Literal["S32", "FP32"], _TYPES] = "S32"
    enable_smooth_quant: bool = False
    enable_adaround: bool = False
    enable_brecq: bool = False
    enable_lsq: bool = False
    enable_easy_quant: bool = False
    smooth_quant_threshold: Annotated[Number, Idle(_SEARCHED)] = 0.2
    smooth_quant_strength: Annotated[Number, Idle(_SEARCHED)] = 0.6
    finetune_epochs: Annotated[Integer, Idle(_TRAINING)] = 500
    finetune_block_size: Annotated[Integer, Idle(_TRAINING)] = 4
    finetune_batch_size: Annotated[Integer, Idle(_TRAINING)] = 1
    finetune_lr: Annotated[Number, Idle(_TRAINING)] = 1e-3
    device: Annotated[Text, Idle(_TRAINING)] = "cpu"
    check: Annotated[Integer, Idle("types are always checked")] = 0
    highest_mix_precision: Annotated[bool, Idle(_PRIVATE)] = False
    ln_scale_data_type: Annotated[_AnyType, _TYPES, Idle(_PRIVATE)] = "FP32"
    refine_weight_threshold: Annotated[Number, Idle(_PRIVATE)] = 1e-6
    transformer_opt_level: Annotated[Integer, Idle(_PRIVATE)] = 0
    disable_auto_refine_scale: Annotated[bool, Idle(_PRIVATE)] = False
    disable_quant_optimization: Annotated[bool, Idle(_PRIVATE)] = False


@dataclass(frozen=True)
class Shape(Message):
    shape: Repeated[Integer]


@dataclass(frozen=True)
class InputProcessor(Message):
    tensor_name: Text = EVERY_TENSOR
    tensor_format: Annotated[Colours, _COLOURS] = "AutoColorSpace"
    tensor_layout: Layout = "NCHW"
    src_format: Annotated[Literal[Colours, Planes, "RAW"], _COLOURS] = "AutoColorSpace"
    src_layout: Layout = "NCHW"
    src_dtype: Annotated[Literal["", _TensorType], _TYPES] = ""
    """By default the model's own."""
    src_extra_shapes: Repeated[Shape] = ()
    csc_mode: Annotated[Literal["NoCSC", "Matrix", "FullRange", "LimitedRange"], Enum()] = "NoCSC"
    csc_mat: Repeated[Number] = ()
    mean: Repeated[Number] = ()
    std: Repeated[Number] = ()
    padding: Repeated[Integer] = ()
    padding_mode: Annotated[Literal["constant"], Enum()] = "constant"
    padding_constant_value: Integer = 0
    slicing: Repeated[Integer] = ()
    scale: Number = 0.0
    zeropoint: Integer = 0


@dataclass(frozen=True)
class OutputProcessor(Message):
    tensor_name: Text = EVERY_TENSOR
    dst_perm: Repeated[Integer] = ()
    output_dtype: Annotated[Literal["FP32", "U8"], _TYPES] = "FP32"
    tensor_layout: Annotated[Layout, Idle("only dst_perm moves an output's axes")] = "NCHW"


@dataclass(frozen=True)
class ConstProcessor(Message):
    name: Text
    data: Repeated[Number] = ()
    data_path: Text = ""


@dataclass(frozen=True)
class OpProcessor(Message):
    op_name: Text
    attrs: Struct


@dataclass(frozen=True)
class Compiler(Message):
    static_batch_sizes: Repeated[Integer] = ()
    max_dynamic_batch_size: Integer = 0
    check: Annotated[Literal[0, 1, 2, 3], Enum()] = 0
    check_mode: Annotated[Literal["CheckOutput", "CheckPerLayer"], Enum()] = "CheckOutput"
    check_rtol: Number = 1e-5
    check_atol: Number = 0.0
    check_cosine_simularity: Number = 0.999
    check_tensor_black_list: Repeated[Text] = ()
    input_sample_dir: Annotated[Text, Idle("the check runs on the samples of the precision analysis")] = ""
    disable_ir_fix: Annotated[bool, Idle("a baked batch is always rewritten, and checked")] = False
    ddr_bw_limit: Annotated[Number, Idle(_COMPILER)] = 0.0
    npu_perf: Annotated[bool, Idle(_COMPILER)] = False
    enable_slice_mode: Annotated[bool, Idle(_COMPILER)] = False
    enable_tile_mode: Annotated[bool, Idle(_COMPILER)] = False
    enable_data_soft_compression: Annotated[bool, Idle(_COMPILER)] = False
    compiler_group_patterns: Annotated[Repeated[Struct], Idle(_COMPILER)] = ()
    sub_configs: Annotated[Repeated[Struct], Idle(_COMPILER)] = ()


@dataclass(frozen=True)
class Debug(Message):
    dump_frontend_graph: bool = False


@dataclass(frozen=True)
class Config(Message):
    input: Text = ""
    output_dir: Text = ""
    output_name: Text = "compiled.onnx"
    work_dir: Annotated[Text, Idle("temporary files go where TMPDIR says")] = ""
    model_type: Annotated[
        Literal["ONNX", "QuantAxModel", "QuantONNX"], Enum(("ONNX", "QuantAxModel", "", "QuantONNX"))
    ] = "ONNX"
    target_hardware: Text = "AX650"
    npu_mode: Annotated[Text, Idle(_COMPILER)] = "NPU1"
    input_shapes: Text = ""
    onnx_opt: OnnxOpt = field(default_factory=OnnxOpt)
    quant: Quant = field(default_factory=Quant)
    input_processors: Repeated[InputProcessor] = ()
    output_processors: Repeated[OutputProcessor] = ()
    const_processors: Repeated[ConstProcessor] = ()
    op_processors: Repeated[OpProcessor] = ()
    quant_op_processors: Annotated[Repeated[OpProcessor], Idle("it edits the vendor's own quantised graph")] = ()
    compiler: Compiler = field(default_factory=Compiler)
    debug: Debug = field(default_factory=Debug)
