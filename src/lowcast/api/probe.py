"""`probe`: learn how a backend computes from a few crafted graphs, and write that as a target."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lowcast.api.command import command
from lowcast.api.shared import check_outputs
from lowcast.evaluate.verdict import Verdict, verdict_of
from lowcast.runtime.backends.remote import DEFAULT_TIMEOUT, Remote
from lowcast.runtime.choose import choose_backend
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.probes import FLOAT_INPUTS, IntegerKernels, Probed, probe_floats, probe_integers, probe_rounding
from lowcast.support import progress
from lowcast.support.errors import RunError
from lowcast.support.files import PathLike, paths_among, write_text
from lowcast.targets import load_target
from lowcast.targets.compute import BUILT_IN, INTEGER_INPUT, ComputeType
from lowcast.targets.files import VERSION
from lowcast.targets.resolver import ComputeTypeResolver


@dataclass(frozen=True)
class ProbeResult:
    verdict: Verdict
    """Always "unverified": no model was measured."""
    backend: str
    compute_types: Mapping[str, ComputeType]
    """How its matrix ops compute, by the type of their inputs."""
    rounds_between_nodes: bool | None
    unknown: tuple[str, ...]
    """The target's settings that the probes could not make out."""
    output: Path | None
    notes: tuple[str, ...]
    toml: str = field(repr=False)


@command
def probe(
    backend: str, output: PathLike | None = None, *, target: PathLike = "generic", timeout: float = DEFAULT_TIMEOUT
) -> ProbeResult:
    """Learn how a backend computes, and write that to `output` as a target's file.

    `target` matters only if the backend is the emulator.
    """
    path = None if output is None else Path(output)
    hardware = load_target(target)
    check_outputs([path], paths_among(target))
    runtime = choose_backend(backend, Emulator(hardware, ComputeTypeResolver(hardware)), timeout)
    floats = {kind: probe_floats(runtime, kind) for kind in progress.track(FLOAT_INPUTS, "Probing")}
    integers = probe_integers(runtime)
    rounding = probe_rounding(runtime)

    probes: list[Probed[Any]] = [*floats.values(), integers, rounding]
    notes = tuple(each.note for each in probes if each.note)
    if not any(each.ran for each in probes):
        raise RunError(f"{backend} ran none of the probes. {notes[0]}")
    if isinstance(runtime, Remote) and any(each.nodes for each in runtime.fallbacks.values()):
        notes += (f"{runtime.name} left some probes to the CPU, so what they found holds for the CPU.",)
    unknown = tuple(setting for each in probes for setting in each.unknown)
    units = {kind: each.value for kind, each in floats.items() if each.value is not None}
    if integers.value is not None:
        units[INTEGER_INPUT] = integers.value.unit
    text = _target_file(runtime.name, units, integers.value, rounding.value, unknown)
    if path is not None:
        write_text(path, text)
    return ProbeResult(verdict_of([]), runtime.name, units, rounding.value, unknown, path, notes, text)


def _target_file(
    backend: str,
    units: Mapping[str, ComputeType],
    integers: IntegerKernels | None,
    rounds_between_nodes: bool | None,
    unknown: Sequence[str],
) -> str:
    top: dict[str, object] = {"version": VERSION, "description": f"As probed on {backend}", "unknown": unknown}
    if rounds_between_nodes is not None:
        top["rounds_between_nodes"] = rounds_between_nodes
    tables: dict[str, Mapping[str, object]] = {}
    if integers is not None and integers.unit.saturation:  # 7-bit weights cannot saturate
        placement = "kernels" if integers.need_quantised_results else "operands"
        tables["quantisation"] = {"placement": placement, "activations": "uint8", "weight_bits": 7}
    for kind, unit in units.items():
        name = next((name for name, each in BUILT_IN.items() if each == unit), f"probed-{kind}")
        tables[f"inputs.{kind}"] = {"compute_types": [name]}
        if name not in BUILT_IN:
            tables[f"compute_types.{name}"] = asdict(unit)
    return _toml_lines(top) + "".join(f"\n[{name}]\n{_toml_lines(table)}" for name, table in tables.items())


def _toml_lines(table: Mapping[str, object]) -> str:
    """JSON's strings, numbers and lists are valid in TOML too, except that TOML forbids the character DEL."""
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
    return "".join(lines).replace("\x7f", " ")
