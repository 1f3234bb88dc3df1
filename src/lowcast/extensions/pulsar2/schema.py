"""Every field of a config, with Pulsar2's defaults. Those that have no effect here say why."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

_COMPILER = "it steers the vendor's compiler"
_PRIVATE = "it steers a pass that only the vendor's quantiser has"
_TRAINING = "lowcast rounds weights in one pass on the CPU, without training"
_SEARCHED = "lowcast picks the smoothing of each layer by measuring"


@dataclass(frozen=True)
class Idle:
    why: str


@dataclass(frozen=True)
class Numbered:
    """The words that protobuf's numbers stand for, from 0. An empty word means the default."""

    words: tuple[str, ...]


_TYPES = Numbered(("", "U8", "S8", "U16", "S16", "U32", "S32", "U64", "S64", "FP16", "FP32"))
_COLOURS = Numbered(("AutoColorSpace", "GRAY", "BGR", "RGB", "RGBA", "", "YUV420SP", "YVU420SP", "YUYV422", "UYVY422"))
LayerType = Annotated[Literal["U8", "S8", "U16", "S16", "FP32"], _TYPES]
Layout = Annotated[Literal["NCHW", "NHWC"], Numbered(("", "NHWC", "NCHW"))]
Colours = Literal["AutoColorSpace", "BGR", "RGB", "GRAY"]
Planes = Literal["YUV420SP", "YVU420SP", "YUYV422", "UYVY422"]


@dataclass(frozen=True)
class OnnxOpt:
    disable_onnx_optimization: bool = False
    model_check: bool = False
    enable_onnxsim: Annotated[bool, Idle("lowcast makes only its own exact simplifications")] = False
    disable_transformation_check: Annotated[bool, Idle("model_check covers all the passes at once")] = False
    save_tensors_data: Annotated[bool, Idle("samples are always kept on disk")] = False


@dataclass(frozen=True)
class InputConfig:
    tensor_name: str
    calibration_dataset: str
    calibration_format: Literal["Image", "Numpy", "Binary", "NumpyObject"] = "Image"
    calibration_size: int = 32
    calibration_mean: tuple[float, ...] = ()
    calibration_std: tuple[float, ...] = ()


@dataclass(frozen=True)
class LayerConfig:
    layer_name: str = ""
    layer_names: tuple[str, ...] = ()
    op_type: str = ""
    op_types: tuple[str, ...] = ()
    start_tensor_names: tuple[str, ...] = ()
    end_tensor_names: tuple[str, ...] = ()
    data_type: LayerType = "U8"
    weight_data_type: Annotated[Literal["S8", "FP32"], _TYPES] = "S8"
    output_data_type: Annotated[LayerType, Idle("a result takes the wider type of its writer and its readers")] = "U8"


@dataclass(frozen=True)
class Quant:
    input_configs: tuple[InputConfig, ...] = ()
    layer_configs: tuple[LayerConfig, ...] = ()
    calibration_method: Literal["MinMax", "Percentile", "MSE", "KL"] = "MinMax"
    precision_analysis: bool = False
    precision_analysis_method: Literal["PerLayer", "EndToEnd"] = "PerLayer"
    precision_analysis_mode: Literal["Reference", "NPUBackend"] = "Reference"
    input_sample_dir: str = ""
    conv_bias_data_type: Annotated[Literal["S32", "FP32"], _TYPES] = "S32"
    enable_smooth_quant: bool = False
    enable_adaround: bool = False
    enable_brecq: bool = False
    enable_lsq: bool = False
    enable_easy_quant: bool = False
    smooth_quant_threshold: Annotated[float, Idle(_SEARCHED)] = 0.2
    smooth_quant_strength: Annotated[float, Idle(_SEARCHED)] = 0.6
    finetune_epochs: Annotated[int, Idle(_TRAINING)] = 500
    finetune_block_size: Annotated[int, Idle(_TRAINING)] = 4
    finetune_batch_size: Annotated[int, Idle(_TRAINING)] = 1
    finetune_lr: Annotated[float, Idle(_TRAINING)] = 1e-3
    device: Annotated[str, Idle(_TRAINING)] = "cpu"
    check: Annotated[int, Idle("types are always checked")] = 0
    highest_mix_precision: Annotated[bool, Idle(_PRIVATE)] = False
    ln_scale_data_type: Annotated[Literal["FP32", "S32", "U32"], _TYPES, Idle(_PRIVATE)] = "FP32"
    refine_weight_threshold: Annotated[float, Idle(_PRIVATE)] = 1e-6
    transformer_opt_level: Annotated[int, Idle(_PRIVATE)] = 0
    disable_auto_refine_scale: Annotated[bool, Idle(_PRIVATE)] = False
    disable_quant_optimization: Annotated[bool, Idle(_PRIVATE)] = False


@dataclass(frozen=True)
class Shape:
    shape: tuple[int, ...]


@dataclass(frozen=True)
class InputProcessor:
    tensor_name: str = "DEFAULT"
    tensor_format: Annotated[Colours, _COLOURS] = "AutoColorSpace"
    tensor_layout: Layout = "NCHW"
    src_format: Annotated[Literal[Colours, Planes, "RAW"], _COLOURS] = "AutoColorSpace"
    src_layout: Layout = "NCHW"
    src_dtype: Annotated[Literal["", "U8", "S8", "U16", "S16", "U32", "S32", "FP16", "FP32"], _TYPES] = ""
    """By default the model's own."""
    src_extra_shapes: tuple[Shape, ...] = ()
    csc_mode: Literal["NoCSC", "Matrix", "FullRange", "LimitedRange"] = "NoCSC"
    csc_mat: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    padding: tuple[int, ...] = ()
    padding_mode: Literal["constant"] = "constant"
    padding_constant_value: int = 0
    slicing: tuple[int, ...] = ()
    scale: float = 0.0
    zeropoint: int = 0


@dataclass(frozen=True)
class OutputProcessor:
    tensor_name: str = "DEFAULT"
    dst_perm: tuple[int, ...] = ()
    output_dtype: Annotated[Literal["FP32", "U8"], _TYPES] = "FP32"
    tensor_layout: Annotated[Layout, Idle("only dst_perm moves an output's axes")] = "NCHW"


@dataclass(frozen=True)
class ConstProcessor:
    name: str
    data: tuple[float, ...] = ()
    data_path: str = ""


@dataclass(frozen=True)
class OpProcessor:
    op_name: str
    attrs: dict[str, Any]


@dataclass(frozen=True)
class Compiler:
    static_batch_sizes: tuple[int, ...] = ()
    max_dynamic_batch_size: int = 0
    check: Literal[0, 1, 2, 3] = 0
    check_mode: Literal["CheckOutput", "CheckPerLayer"] = "CheckOutput"
    check_rtol: float = 1e-5
    check_atol: float = 0.0
    check_cosine_simularity: float = 0.999
    check_tensor_black_list: tuple[str, ...] = ()
    input_sample_dir: Annotated[str, Idle("the check runs on the samples of the precision analysis")] = ""
    disable_ir_fix: Annotated[bool, Idle("a baked batch is always rewritten, and checked")] = False
    ddr_bw_limit: Annotated[float, Idle(_COMPILER)] = 0.0
    npu_perf: Annotated[bool, Idle(_COMPILER)] = False
    enable_slice_mode: Annotated[bool, Idle(_COMPILER)] = False
    enable_tile_mode: Annotated[bool, Idle(_COMPILER)] = False
    enable_data_soft_compression: Annotated[bool, Idle(_COMPILER)] = False
    compiler_group_patterns: Annotated[tuple[dict[str, Any], ...], Idle(_COMPILER)] = ()
    sub_configs: Annotated[tuple[dict[str, Any], ...], Idle(_COMPILER)] = ()


@dataclass(frozen=True)
class Debug:
    dump_frontend_graph: bool = False


@dataclass(frozen=True)
class Config:
    input: str = ""
    output_dir: str = ""
    output_name: str = "compiled.onnx"
    work_dir: Annotated[str, Idle("temporary files go where TMPDIR says")] = ""
    model_type: Annotated[
        Literal["ONNX", "QuantAxModel", "QuantONNX"], Numbered(("ONNX", "QuantAxModel", "", "QuantONNX"))
    ] = "ONNX"
    target_hardware: Literal["AX650", "AX620E", "M76H", "AX615", "AX637", "AX8860", "M57"] = "AX650"
    npu_mode: Annotated[Literal["NPU1", "NPU2", "NPU3", "NPU4"], Idle(_COMPILER)] = "NPU1"
    input_shapes: str = ""
    onnx_opt: OnnxOpt = field(default_factory=OnnxOpt)
    quant: Quant = field(default_factory=Quant)
    input_processors: tuple[InputProcessor, ...] = ()
    output_processors: tuple[OutputProcessor, ...] = ()
    const_processors: tuple[ConstProcessor, ...] = ()
    op_processors: tuple[OpProcessor, ...] = ()
    quant_op_processors: Annotated[tuple[OpProcessor, ...], Idle("it edits the vendor's own quantised graph")] = ()
    compiler: Compiler = field(default_factory=Compiler)
    debug: Debug = field(default_factory=Debug)
