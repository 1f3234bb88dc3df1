"""`probe`: learn how a backend computes from a few crafted graphs, and write that as a target."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lowcast.api.shared import check_outputs
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.formats.arrays import Array, Tensors
from lowcast.formats.floats import FloatFormat
from lowcast.graph import edit
from lowcast.runtime.backends.base import Backend
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT
from lowcast.runtime.choose import choose_backend
from lowcast.runtime.emulator import Emulator
from lowcast.support import progress
from lowcast.support.errors import RunError
from lowcast.support.files import PathLike, paths_among, write_text
from lowcast.targets import load_target
from lowcast.targets.compute import BUILT_IN, EXACT, INTEGER_LIMITS, TIES, ComputeType
from lowcast.targets.files import VERSION
from lowcast.targets.resolver import ComputeTypeResolver

_SIDE, _LONG = 32, 1024  # large enough that a runtime uses its matrix unit
_FLOATS: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_FORMATS = [
    EXACT,
    *(BUILT_IN[name] for name in ("tf32", "tf32-truncated", "float16", "bfloat16", "int31", "int16", "int8")),
]
_FORMATS += [ComputeType("bfloat16", rounding="truncate")]


@dataclass(frozen=True)
class ProbeResult:
    verdict: Verdict
    """Always "unverified": no model was measured."""
    backend: str
    compute_types: Mapping[str, ComputeType]
    """By input type."""
    rounds_between_nodes: bool | None
    unknown: tuple[str, ...]
    output: Path | None
    notes: tuple[str, ...]
    toml: str = field(repr=False)


def probe(
    backend: str, output: PathLike | None = None, *, target: PathLike = "generic", timeout: float = DEFAULT_TIMEOUT
) -> ProbeResult:
    """`target` matters only if the backend is the emulator."""
    path, hardware = None if output is None else Path(output), load_target(target)
    check_outputs([path], paths_among(target))
    prober = _Prober(choose_backend(backend, Emulator(hardware, ComputeTypeResolver(hardware)), timeout))
    found = {kind: prober.floats(kind) for kind in progress.track(_FLOATS, "Probing")} | {"int8": prober.integers()}
    units, rounds = {kind: unit for kind, unit in found.items() if unit is not None}, prober.rounds_between_nodes()
    if not units and prober.ran == 0:
        raise RunError(f"{backend} ran none of the probes. {prober.notes[0]}")
    text = _as_toml(prober, units, rounds)
    if path is not None:
        write_text(path, text)
    return ProbeResult(
        verdict_of([]), prober.backend.name, units, rounds, tuple(prober.unknown), path, tuple(prober.notes), text
    )


class _Graph:
    def __init__(self) -> None:
        self.model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="probe"), ir_version=8)
        self.add, self.sample = edit.Editor(self.model).at_end(self.model.graph, "probe"), Tensors()

    def input(self, array: Array) -> ir.Value:
        value = ir.val(f"x{len(self.sample)}", ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape))
        self.model.graph.inputs.append(value)
        self.sample[f"x{len(self.sample)}"] = array
        return value

    def output(self, name: str, value: ir.Value, *shape: int) -> None:
        value.name, value.shape = name, ir.Shape(shape)
        self.model.graph.outputs.append(value)

    def dequantised(self, stored: ir.Value | Array, scale: float, dtype: Any) -> ir.Value:
        return self.add("DequantizeLinear", stored, np.float32(scale), np.zeros((), dtype), type=ir.DataType.FLOAT)

    def quantised(self, value: ir.Value, scale: float, zero: int) -> ir.Value:
        return self.add("QuantizeLinear", value, np.float32(scale), np.uint8(zero), type=ir.DataType.UINT8)


@dataclass
class _Prober:
    backend: Backend
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ran: int = 0
    needs_quantised_results: bool = False

    def _run(self, graph: _Graph, what: str) -> Tensors | None:
        try:
            results = self.backend.open(graph.model)(graph.sample)
        except RunError as error:
            self.unknown.append(what)
            self.notes.append(f"The probe for {what} did not run. {error}")
            return None
        self.ran += 1
        return {name: array.astype(np.float64) for name, array in results.items()}

    def floats(self, kind: str) -> ComputeType | None:
        dtype, graph = _FLOATS[kind], _Graph()
        eye, random = np.eye(_SIDE, dtype=np.float32), np.random.default_rng(0)
        varied = random.uniform(-1, 1, (_SIDE, _SIDE)) * np.exp2(random.integers(-8, 0, (_SIDE, _SIDE)))
        # A product with the identity shows each operand as the unit saw it.
        shown = {"varied": varied, "faint": np.where(eye, 1, varied * 2.0**-28)}
        shown |= {"tiny": varied * 2.0**-30} if kind != "float16" else {}
        operands: dict[str, tuple[Array, Array]] = {name: (array.astype(dtype), eye) for name, array in shown.items()}
        operands |= {f"subnormal{bits}": ((eye * 2.0**-bits).astype(dtype), eye * 2.0**12) for bits in (18, 130)}
        # Each later product is under half a float16 step of the first, alone or in a block of up to 32.
        ramp = np.full((_SIDE, _LONG), 2.0**-6)
        ramp[:, 0] = 2048
        operands["weights"] = eye.astype(dtype), varied.astype(dtype)
        # float16 holds every partial sum of this one, and bfloat16 does not.
        operands["short sum"] = np.where(ramp > 1, 256, 0.5).astype(dtype), np.ones((_LONG, _SIDE))
        operands["sum"] = ramp.astype(dtype), np.ones((_LONG, _SIDE))
        for name, (data, weights) in operands.items():
            graph.output(name, graph.add("MatMul", graph.input(data), weights.astype(dtype)), _SIDE, _SIDE)
        if (got := self._run(graph, kind)) is None:
            return None

        def explains(unit: ComputeType, names: list[str]) -> bool:
            stored = FloatFormat.of(dtype).store
            expected = {
                name: stored(np.matmul(*map(unit.rounded, operands[name]))).astype(np.float64) for name in names
            }
            return all(np.isclose(got[name], want, 2.0**-20, 0).mean() > 0.99 for name, want in expected.items())

        formats = [unit for unit in [BUILT_IN[kind], *_FORMATS] if unit.takes(kind)]
        options = (replace(unit, flush_subnormals=flush) for unit, flush in itertools.product(formats, (False, True)))
        stalls = bool((got["sum"] == 2048).all())
        unit = next((each for each in options if explains(each, ["weights", *(["varied"] if stalls else shown)])), None)
        if unit is None:
            self.unknown.append(kind)
            self.notes.append(f"No known operand format explains its {kind} results.")
            return None
        if unit.operands in INTEGER_LIMITS:  # small terms vanish under its scale, which also leaves nothing subnormal
            return unit
        if stalls and (got["short sum"] < 700).any():
            self.unknown.append(f"{kind}.accumulator")
            self.notes.append(f"Its {kind} sums are coarser than float16's, which no compute type describes.")
            return unit
        if stalls:  # such an accumulator hides the operands' range
            unit = replace(BUILT_IN["float16"] if unit.operands == "tf32" else unit, accumulator="float16")
        if not stalls and not (got["sum"] > 2056).all():
            self.unknown.append(f"{kind}.accumulator")
        self.unknown += [f"{kind}.block"] * stalls
        faintest = "subnormal18" if "float16" in (unit.operands, kind) else "subnormal130"
        return replace(unit, flush_subnormals=not got[faintest].any()) if not stalls or "18" in faintest else unit

    def integers(self) -> ComputeType | None:
        graph, full = _Graph(), np.full((_SIDE, _SIDE), 255, np.uint8)
        add, heavy = graph.add, np.full((_SIDE, _SIDE), 127, np.int8)

        def layer(op_type: str, data: Array, weights: Array) -> ir.Value:
            return add(
                op_type, graph.dequantised(graph.input(data), 1, np.uint8), graph.dequantised(weights, 1, np.int8)
            )

        graph.output("full", graph.quantised(layer("MatMul", full, heavy), 2**13, 0), _SIDE, _SIDE)
        graph.output(
            "unfused", layer("Conv", full.reshape(1, _SIDE, 4, -1), heavy[..., None, None]), 1, _SIDE, 4, _SIDE // 4
        )
        halves = np.tile(np.array([-5, -3, -1, 1, 3, 5, 0, 2], np.int8), _SIDE // 8)
        ties = layer("MatMul", np.eye(_SIDE, dtype=np.uint8), np.tile(halves, (_SIDE, 1)))
        graph.output("ties", graph.quantised(ties, 2, 128), _SIDE, _SIDE)
        if (got := self._run(graph, "int8")) is None:
            return None
        exact, clipped = (round(total / 2**13) for total in (255 * 127 * _SIDE, 32767 * _SIDE // 2))
        saturation = {exact: False, clipped: True}.get(int(got["full"].max()))
        self.needs_quantised_results = bool(saturation and got["unfused"].min() > 32767 * _SIDE / 2)
        steps = halves / 2
        rules = {
            "even": np.rint(steps),
            "up": np.floor(steps + 0.5),
            "down": np.ceil(steps - 0.5),
            "away": np.sign(steps) * np.floor(abs(steps) + 0.5),
            "zero": np.sign(steps) * np.ceil(abs(steps) - 0.5),
        }
        rule = next((name for name in TIES if (got["ties"] - 128 == rules[name]).all()), None)
        self.unknown += ["int8.saturation"] * (saturation is None) + ["int8.ties"] * (rule is None)
        return ComputeType("int8", saturation=bool(saturation), ties=rule or "even")

    def rounds_between_nodes(self) -> bool | None:
        graph = _Graph()
        x = graph.input(np.full(_SIDE, 300, np.float16))
        graph.output("y", graph.add("Div", graph.add("Mul", x, x), x), _SIDE)
        got = self._run(graph, "rounds_between_nodes")
        if got is None or not (
            (got["y"] == 300).all() or (got["y"] > 300).all() or np.allclose(got["y"], 65504 / 300, 0.01)
        ):
            self.unknown += ["rounds_between_nodes"] * (got is not None)
            return None
        return bool((got["y"] != 300).all())


def _as_toml(prober: _Prober, units: dict[str, ComputeType], rounds: bool | None) -> str:
    def line(key: str, value: object) -> str:
        return f"{key} = {json.dumps(value, ensure_ascii=False).replace(chr(127), ' ')}"

    lines = [line("version", VERSION), line("description", f"As probed on {prober.backend.name}")]
    lines += [line("unknown", prober.unknown), *([line("rounds_between_nodes", rounds)] if rounds is not None else [])]
    if "int8" in units and units["int8"].saturation:
        placement = "kernels" if prober.needs_quantised_results else "operands"
        lines += [
            "",
            "[quantisation]",
            line("placement", placement),
            line("activations", "uint8"),
            line("weight_bits", 7),
        ]
    for kind, unit in units.items():
        name = next((name for name, each in BUILT_IN.items() if each == unit), f"probed-{kind}")
        lines += ["", f"[inputs.{kind}]", line("compute_types", [name])]
        if name not in BUILT_IN:
            lines += ["", f"[compute_types.{name}]", *itertools.starmap(line, asdict(unit).items())]
    return "\n".join(lines) + "\n"
