"""The command line's grammar. Each option's destination is the name of an argument of the command's function.

This imports nothing heavy, so that `--help` is quick.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lowcast import __version__
from lowcast.support.errors import InputError

_EXIT_CODES = "Exit codes: 0 within tolerance; 1 measured and outside it; 2 bad input or usage; 3 could not run."
IMAGE_OPTIONS = ("resize", "mean", "std", "pixel_range", "colours", "layout")
"""These go to `Images`, and not to the command."""
_USUAL = "All that are given must hold. Default: 40 dB for fp16 and int16, 22 dB for bf16, else cosine 0.99."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _print_message(self, message: str, file: Any = None) -> None:
        """argparse's own ignores a failed write, so `--help` would succeed on a full disk."""
        print(message, end="", file=file)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lowcast",
        description="Lower ONNX models to low precision within a measured tolerance, and find why numbers are wrong.",
        epilog=f"New here? Try `lowcast demo`. {_EXIT_CODES}",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lowcast {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, define) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_EXIT_CODES,
            argument_default=argparse.SUPPRESS,  # defaults live in the functions alone
            allow_abbrev=False,
        )
        define(command)
        if name not in ("demo", "probe"):
            custom = "ONNX Runtime custom ops that the model uses, as `plugin` builds them"
            command.add_argument("--library", dest="libraries", metavar="FILE.so", action="append", help=custom)
        command.add_argument("--report", metavar="FILE", help="write the whole result as FILE.json or FILE.html")
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    """Return the options that were given. For `build`, any other `--field` becomes one of its `overrides`."""
    known, rest = parser.parse_known_args(words)
    if known.command != "build" or (rest and not rest[0].startswith("--")):
        return vars(parser.parse_args(words))
    return vars(known) | {"overrides": _overrides(rest)}


def salvage(words: Sequence[str]) -> dict[str, Any]:
    """Find where reports were to go in a command line that does not parse."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--report", nargs="?")
    if words[0] in ("diagnose", "plugin"):
        parser.add_argument("-o", "--output", nargs="?")
    if words[0] == "build":
        parser.add_argument("--config", nargs="?")
        parser.add_argument("--output_dir", "--output-dir", nargs="?")
    found, _ = parser.parse_known_args(words)
    options = {name: value for name, value in vars(found).items() if value}
    if "output_dir" in options:
        options["overrides"] = {"output_dir": options.pop("output_dir")}
    return options


def _overrides(words: Sequence[str]) -> dict[str, list[str] | str | bool]:
    """A field with several values gives a list, one with a single value gives that, and one with none gives True."""
    fields: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, *values = word[2:].split("=", 1)
            fields[name] = values
        else:
            fields[name].append(word)
    overrides: dict[str, list[str] | str | bool] = {}
    for name, values in fields.items():
        if len(values) > 1:
            overrides[name] = values
        else:
            overrides[name] = values[0] if values else True
    return overrides


def _lower(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX model, its folder, or a saved Paddle model")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a file, or a folder for a folder")
    parser.add_argument("--precision", metavar="P", help="fp16, bf16, int8, int8-dynamic, int16, fp8 or int4")
    _data(parser, "; without it the result is unverified")
    _target(parser, "generic, checked in this machine's ONNX Runtime")
    _compute_types(parser)
    _tolerance(parser)
    _scheduler(parser)
    parser.add_argument("--max-megabytes", metavar="N", type=float, help="find the best model within this size")
    parser.add_argument("--no-widen", dest="widen", action="store_false", help="measure, but do not search")
    parser.add_argument("--plan", metavar="FILE", help="apply a saved plan instead of making one")
    parser.add_argument("--lower-io", action="store_true", help="give inputs and outputs the 16-bit type too")
    group = parser.add_argument_group("quantisation")
    group.add_argument("--rest", metavar="P", help="fp16 or bf16, for what is not quantised (default: float32)")
    group.add_argument("--calibration", metavar="M", help="mse (the default), minmax, percentile or kl")
    steps = (
        "leave out smoothing, feedback, bias-correction, refinement, splitting, scale-search, refitting "
        "or vocabulary-cut"
    )
    group.add_argument("--skip", metavar="STEP", nargs="+", action="extend", help=steps)
    pins = parser.add_argument_group("pins", "Names may be globs. A pin on a node wins over one on its op type.")
    for verb, effect in (("keep", "leave in float32"), ("force", "lower whatever the risk")):
        for kind, metavar in (("node", "NAME"), ("op", "TYPE")):
            flag, dest = f"--{verb}-{kind}", f"{verb}_{kind}s"
            pins.add_argument(flag, dest=dest, metavar=metavar, nargs="+", action="extend", help=effect)
    paddle = parser.add_argument_group("Paddle models", "MODEL is a .json or .pdmodel file, its folder or its prefix.")
    python = "one that has paddle2onnx (default: $LOWCAST_PADDLE_PYTHON, else this one)"
    paddle.add_argument("--paddle-python", metavar="PYTHON", help=python)
    for colour, effect in (("black", "Paddle ops to leave in float32"), ("white", "Paddle ops to lower at any risk")):
        paddle.add_argument(f"--{colour}-list", metavar="OP", nargs="+", action="extend", help=effect)
    kept = "inputs and outputs keep their saved types (the default), or follow the precision"
    paddle.add_argument("--keep-io-types", action=argparse.BooleanOptionalAction, help=kept)


def _compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference", metavar="REFERENCE", help="the model that is right, its folder, or its checkpoints"
    )
    parser.add_argument("candidate", metavar="CANDIDATE", help="the model to measure, from any tool, or checkpoints")
    _data(parser, "; without it inputs are made up")
    _target(parser)
    _compute_types(parser)
    _backend(parser, "emulator")
    _tolerance(parser)
    _scheduler(parser)


def _diagnose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model that gives wrong numbers, or its folder")
    _data(parser, required=True)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="gets report.json and repro/")
    _backend(parser, "ort")
    parser.add_argument("--reference", metavar="MODEL", help="its float32 source, to check the graph against")
    parser.add_argument("--golden", metavar="PATH", help="outputs or checkpoints from the original framework")
    parser.add_argument(
        "--passes",
        metavar="PIPELINE",
        help="your own passes: MODULE:NAME, a folder of models dumped after each, or a lowcast plan",
    )
    parser.add_argument("--mode", metavar="M", help="auto (the default), or one stage: graph, pass or kernel")
    _state(parser)
    _target(parser)
    _tolerance(parser, "For the graph stage and your own passes. By default it follows from the types.", metric=False)


def _extract(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="OUT.onnx", required=True)
    for flag, dest, metavar, effect in (
        ("--from", "from_tensors", "TENSOR", "where the cut starts (default: the inputs)"),
        ("--to", "to_tensors", "TENSOR", "where it ends (default: the outputs)"),
        ("--node", "nodes", "NAME", "cut around these nodes instead"),
    ):
        parser.add_argument(flag, dest=dest, metavar=metavar, nargs="+", action="extend", help=effect)
    _data(parser, "; the values at the cut go to OUT.inputs/ and OUT.outputs/")


def _rebatch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="OUT.onnx", required=True)
    parser.add_argument("--batch", metavar="N|dynamic", type=_number_or_word, help="the new batch size")
    _pairs(parser, "--dim", "dims", "NAME=SIZE", "fix a named dimension", _number_or_word)
    where = "where an input has its batch, or 'none' if all rows share it (default: found from the graph)"
    _pairs(parser, "--batch-axis", "batch_axes", "INPUT=AXIS", where, _number_or_word)
    _data(parser, "; without it inputs are made up")


def _build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", required=True, help="JSON with comments, YAML or TOML")
    parser.usage = "%(prog)s --config FILE [--input MODEL] [--output_dir DIR] [--FIELD VALUE ...]"
    fields = "Any field can be given by its dotted name, and beats the file: --input model.onnx --output_dir out "
    parser.add_argument_group("fields", fields + "--quant.calibration_method MSE --compiler.static_batch_sizes 1 4")
    _tolerance(parser, "With one, layers are widened to meet it. Without, cosine 0.98 is only checked.", metric=False)


def _plugin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="gets the projects and the swapped model")
    for flag, dest, metavar, effect in (
        ("--node", "nodes", "NAME", "nodes that touch become one plugin"),
        ("--op", "ops", "TYPE", "each node of this type becomes one; identical ones share it"),
    ):
        parser.add_argument(flag, dest=dest, metavar=metavar, nargs="+", action="extend", help=effect)
    _pairs(parser, "--name", "names", "NODE=PLUGIN", "the plugin's name, for a node or an op type")
    _data(parser, ", to learn shapes and values from")
    for runtime in ("onnxruntime", "tensorrt"):
        parser.add_argument(f"--{runtime}-root", metavar="DIR", help=f"its headers (default: {runtime.upper()}_ROOT)")


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    _data(parser, required=True)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="gets one NNN.npz for each sample")
    _target(parser)
    _compute_types(parser)
    _backend(parser, "emulator")


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    _data(parser, ", to count multiply-adds on")
    _target(parser)
    _compute_types(parser)


def _probe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="TARGET.toml", required=True)
    _backend(parser, None)
    _target(parser)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="where its files go (default: lowcast-demo)")


def _data(parser: argparse.ArgumentParser, remark: str = "", *, required: bool = False) -> None:
    parser.add_argument(
        "--data", required=required, action=_Once, help=f"arrays, text, a table, images or audio{remark}"
    )
    group = parser.add_argument_group("images as data", "Size and layout follow from the model where it fixes them.")
    sizes = "HEIGHT WIDTH to stretch to, or the shorter SIDE before the middle is cut out"
    group.add_argument("--resize", metavar="N", type=int, nargs="+", help=sizes)
    group.add_argument("--mean", metavar="X", type=float, nargs="+", help="subtracted from each pixel, by channel")
    group.add_argument("--std", metavar="X", type=float, nargs="+", help="what it is then divided by")
    group.add_argument("--pixel-range", metavar="N", type=int, help="1 or 255, where --mean and --std do not tell")
    group.add_argument("--colours", "--colors", metavar="C", help="RGB (the default), BGR or GRAY")
    group.add_argument("--layout", metavar="L", help="NCHW or NHWC")


def _scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster (default: in this process)")


def _target(parser: argparse.ArgumentParser, default: str = "generic") -> None:
    parser.add_argument("--target", metavar="T", help=f"a built-in target or a TOML file (default: {default})")


def _compute_types(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compute types", "How matrix ops compute in the emulator, such as tf32 or int16.")
    group.add_argument("--compute-type", metavar="TYPE", help="or INPUT=TYPE,... by the type of the inputs")
    _pairs(group, "--node-compute-type", "node_compute_types", "NAME=TYPE", "names may be globs")


def _number_or_word(text: str) -> int | str | None:
    """The command's function says what is wrong with any other word."""
    if text.isdecimal():
        return int(text)
    return None if text.lower() == "none" else text.lower()


def _pairs(parser: Any, flag: str, dest: str, metavar: str, effect: str, read: Callable[[str], Any] = str) -> None:
    parser.add_argument(flag, dest=dest, metavar=metavar, nargs="+", action=_Pairs, const=read, help=effect)


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if vars(namespace).setdefault(self.dest, value) is not value:
            parser.error(f"argument {flag} is given twice. Put all the samples in one folder")


class _Pairs(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        for text in values:
            name, _, setting = text.rpartition("=")
            if not name or not setting:
                parser.error(f"argument {flag} takes {self.metavar}, not '{text}'")
            vars(namespace).setdefault(self.dest, {})[name] = self.const(setting)


def _backend(parser: argparse.ArgumentParser, default: str | None) -> None:
    kinds = "emulator, ort[:PROVIDER], openvino[:DEVICE], qnn, webgpu or 'cmd:PROGRAM {model} {inputs} {outputs}'"
    parser.add_argument(
        "--backend", metavar="B", required=not default, help=kinds + (f" (default: {default})" if default else "")
    )
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help="for each launch of it (default: 600)")


def _tolerance(parser: argparse.ArgumentParser, remark: str = _USUAL, *, metric: bool = True) -> None:
    group = parser.add_argument_group("tolerance", remark)
    group.add_argument("--min-sqnr", metavar="DB", type=float, help="signal-to-noise ratio of the worst output")
    group.add_argument("--min-cosine", metavar="C", type=float, help="cosine similarity of the worst output")
    if not metric:
        return
    group.add_argument("--metric", metavar="MODULE:FUNCTION", help="f(reference_outputs, outputs); higher is better")
    group.add_argument("--min-metric", metavar="X", type=float, help="the metric's mean over samples (default: 0.99)")
    group = parser.add_argument_group("task", "A bound on the task takes the place of the default tolerance.")
    tasks = "classification, embedding, ctc, detection, language or speech (default: what the folder's config says)"
    group.add_argument("--task", metavar="T", help=tasks)
    group.add_argument("--min-agreement", metavar="F", type=float, help="the share of the source's answers to keep")
    group.add_argument("--max-drop", metavar="F", type=float, help="the loss in the task's metric, against labels")
    group.add_argument("--max-kl", metavar="NATS", type=float, help="the mean divergence of predicted distributions")
    _state(group)


def _state(parser: Any) -> None:
    _pairs(parser, "--state", "state", "INPUT=OUTPUT", "feed an output back; consecutive samples are then steps")


_COMMANDS = {
    "lower": ("take a model to low precision, within a tolerance", _lower),
    "compare": ("measure a model against its reference, and say where the damage starts", _compare),
    "diagnose": ("name the op, pass or kernel behind wrong numbers, and write a reproducer", _diagnose),
    "extract": ("cut part of a model out, with the real values at the cut", _extract),
    "rebatch": ("change a model's batch size, and check the result row by row", _rebatch),
    "run": ("run a model on samples under true rounding, and save its outputs", _run),
    "inspect": ("show a model's types, ops, multiply-adds and risky constants", _inspect),
    "build": ("quantise a model as a Pulsar2 config describes", _build),
    "probe": ("learn how a backend computes, and write it as a target", _probe),
    "plugin": ("generate verified kernels for some nodes, for TensorRT and ONNX Runtime", _plugin),
    "demo": ("break a small Transformer by plain conversion, then lower it properly", _demo),
}
