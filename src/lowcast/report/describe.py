"""Each command's result as a page."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import singledispatch

from lowcast.commands.compare import CompareResult
from lowcast.commands.demo import DemoResult
from lowcast.commands.diagnose import DiagnoseResult
from lowcast.commands.extract import ExtractResult
from lowcast.commands.inspect import InspectResult
from lowcast.commands.lower import LowerResult
from lowcast.commands.probe import ProbeResult
from lowcast.commands.run import RunResult
from lowcast.data.signature import spell_shape
from lowcast.errors import InputError, LowcastError
from lowcast.faults.damage import TensorFigures
from lowcast.faults.finding import Fault
from lowcast.measure.figures import Figures
from lowcast.measure.snapshot import Snapshot
from lowcast.numerics.formats import spell
from lowcast.plan import Plan
from lowcast.report.page import Block, Code, Page, Table, count, db, fixed, percent, shares
from lowcast.targets.compute import ComputeType


@singledispatch
def describe(result: object) -> Page:
    raise InputError(f"Expected the result of a lowcast command, not {type(result)}.")


@describe.register
def _error(error: LowcastError) -> Page:
    return Page("error", str(error))


@describe.register
def _lower(result: LowerResult) -> Page:
    if result.verdict == "unverified":
        headline = f"Lowered to {result.precision} by structural rules alone. Without data, nothing was measured."
    else:
        which = "held-back sample" if result.held_back else "sample"
        headline = (
            f"{result.precision}: {_figures(result)} on {count(result.samples, which)} (asked: {result.tolerance})."
        )
    macs = f"Multiply-adds: {shares(result.macs)}. " if result.macs else ""
    sensitivity = [
        (group.nodes[0], str(len(group.nodes)), db(group.sqnr_db), "yes" if group.widened else "no")
        for group in sorted(result.sensitivity, key=lambda group: group.sqnr_db)
    ]
    curve = [(percent(point.macs), str(point.nodes), db(point.sqnr_db)) for point in result.curve]
    written = " and ".join(str(path) for path in (result.output, result.plan_file) if path)
    blocks: list[Block] = [
        f"{macs}Size: {result.size:.2f} of the source.",
        _outputs(result.outputs, brief=8 if len(result.outputs) > 1 or result.verdict == "fail" else 0),
        *_plan(result.plan),
        Table("Most sensitive", ("From node", "Nodes", "Lowered alone", "Widened"), sensitivity, brief=3 * bool(curve)),
        Table("Accuracy against cost, on the worst samples", ("Multiply-adds lowered", "Nodes", "SQNR"), curve),
        *_snapshot(result.snapshot),
        *_compute_types([(name, each.type, each.reason) for name, each in result.plan.compute.items()]),
        *result.notes,
        f"Wrote {written}." if written else "",
    ]
    return Page(result.verdict, headline, blocks)


def _compute_types(rows: list[tuple[str, str, str]]) -> Iterator[Table]:
    groups = defaultdict(list)
    for name, *decision in rows:
        groups[tuple(decision)].append(name)
    summary = [(_and_more(names), *decision) for decision, names in groups.items()]
    yield Table("Compute types", ("Node", "Computes in", "Why"), rows if len(rows) <= 8 else summary)
    yield Table("Each node's compute type", ("Node", "Computes in", "Why"), rows if len(rows) > 8 else [], brief=0)


def _and_more(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


@describe.register
def _probe(result: ProbeResult) -> Page:
    rows = [
        (kind, f"{unit.operands}, {unit.rounding}", unit.accumulator, _details(kind, unit, result.unknown))
        for kind, unit in result.compute_types.items()
    ]
    rounds = {True: "float16 is rounded between nodes.", False: "float16 is not rounded between nodes.", None: ""}
    blocks: list[Block] = [
        Table("Matrix ops", ("Inputs", "Operands", "Accumulator", "Also"), rows),
        rounds[result.rounds_between_nodes],
        f"Unknown: {', '.join(result.unknown)}." if result.unknown else "",
        *result.notes,
        f"Wrote {result.output}." if result.output else "",
    ]
    return Page("done", f"Probed {result.backend}.", blocks)


def _details(kind: str, unit: ComputeType, unknown: Sequence[str]) -> str:
    if kind != "int8":
        return "flushes subnormals" if unit.flush_subnormals else "keeps subnormals"
    known = {"saturation": "saturates at 16 bits" if unit.saturation else "exact sums", "ties": f"ties go {unit.ties}"}
    return ", ".join(text for key, text in known.items() if f"int8.{key}" not in unknown)


def _snapshot(snapshot: Snapshot | None) -> Iterator[str | Table]:
    if snapshot is not None:
        ops, tensors = (
            ", ".join(f"{n:,} {state}" for state, n in each.items()) for each in (snapshot.ops, snapshot.tensors)
        )
        yield f"Ops: {ops}. Tensors: {tensors}."
        left = ", ".join(f"{len(names)} {op_type}" for op_type, names in snapshot.in_float.items())
        yield f"Left in float: {left}." if left else "Nothing computes in float."
        yield Table(
            "Nodes in float", ("Op", "Nodes"), [(k, ", ".join(v)) for k, v in snapshot.in_float.items()], brief=0
        )


def _plan(plan: Plan) -> Iterator[str | Table]:
    wide = [name for name, choice in plan.nodes.items() if choice.precision == "int16" != plan.precision]
    done = {
        f"{count(len(plan.kept), 'node')} kept in float32": plan.kept,
        f"{count(len(wide), 'node')} with 16-bit activations": wide,
        f"{count(len(plan.smoothing), 'operand')} smoothed": plan.smoothing,
        f"{count(len(plan.rescales), 'matrix op')} rescaled": plan.rescales,
        f"{count(len(plan.masks), 'mask')} given a safe value": plan.masks,
        f"{count(len(plan.folds), 'BatchNormalization')} folded": plan.folds,
    }
    if any(done.values()):
        yield f"Plan: {', '.join(what for what, any_ in done.items() if any_)}."
    by_reason = defaultdict(list)
    for name, choice in plan.nodes.items():
        by_reason[choice.precision, choice.reason].append(name)
    rows = [(name, "rescaled", entry.reason) for name, entry in plan.rescales.items()][:2]
    for (precision, reason), names in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:4]:
        rows.append((_and_more(names), precision, reason))
    yield Table("Main exceptions", ("Node", "Precision", "Why"), rows)
    everything = [(name, choice.precision, choice.reason) for name, choice in plan.nodes.items()]
    everything += [(name, f"x 2^{e.first + e.second}", e.reason) for name, e in plan.rescales.items()]
    everything += [(name, f"cut to {spell(e.magnitude)}", e.reason) for name, e in plan.masks.items()]
    everything += [(name, "smoothed", entry.reason) for name, entry in plan.smoothing.items()]
    everything += [(name, "weights", entry.reason) for name, entry in plan.weights.items()]
    yield Table("All exceptions", ("Name", "Decision", "Why"), everything, brief=0)


@describe.register
def _compare(result: CompareResult) -> Page:
    if result.checkpoints:
        return _checkpoints(result)
    where = "the emulator" if result.backend == "emulator" else result.backend
    headline = f"{_figures(result)} on {count(result.samples, 'sample')} in {where} (asked: {result.tolerance})."
    blocks: list[Block] = [
        str(result.origin or ""),
        _outputs(result.outputs),
        *tensor_tables(result.tensors, brief=5 if result.verdict == "fail" else 0),
        *result.notes,
    ]
    return Page(result.verdict, headline[0].upper() + headline[1:], blocks)


def _checkpoints(result: CompareResult) -> Page:
    rows = [
        (
            each.name,
            each.candidate,
            f"{each.paired_by} {each.layout}".strip(),
            *_cells(each),
            "" if each.passed else "bad",
        )
        for each in result.checkpoints
    ]
    columns = ("Reference", "Candidate", "Paired by", *_COLUMNS, "")
    headline = f"{count(len(rows), 'checkpoint')} agree (asked: {result.tolerance})."
    start = next((index for index, each in enumerate(result.checkpoints) if not each.passed), len(rows))
    if result.first_bad is not None:
        good = "none is good before it" if result.last_good is None else f"the last good one is '{result.last_good}'"
        headline = f"The first bad checkpoint is '{result.first_bad}'; {good} (asked: {result.tolerance})."
    near = Table("Checkpoints", columns, rows[max(start - 3, 0) : start + 3])
    return Page(result.verdict, headline, [near, Table("All checkpoints", columns, rows, brief=0), *result.notes])


@describe.register
def _diagnose(result: DiagnoseResult) -> Page:
    blocks: list[Block] = []
    for fault in result.faults:
        nodes = ", ".join(fault.nodes[:6]) + (f" and {len(fault.nodes) - 6} more" if fault.nodes[6:] else "")
        blocks += [
            f"Nodes: {nodes}" if nodes else "",
            fault.detail + (f" Seen on {fault.sample}." if fault.sample else ""),
            *(Code(title, "\n".join(lines[:12])) for title, lines in _listings(fault).items() if lines),
        ]
    written = ", ".join(map(str, result.reproducers))
    launches = f"The backend was launched {count(result.launches, 'time')}. " if result.launches else ""
    blocks += [*result.notes, (launches + (f"Wrote {written}." if written else "")).strip()]
    if not result.faults:
        stages = " or ".join(result.checked)
        where = f" with {result.backend}" if result.launches else ""
        return Page("pass", f"No {stages} fault on {count(result.samples, 'sample')}{where}.", blocks)
    first = result.faults[0]
    what = {"graph": "The graph itself", "kernel": f"A kernel of {result.backend}", "pass": "An optimisation"}[
        first.stage
    ]
    if first.passes:
        what = " with ".join(first.passes) + (f", which brings in {', '.join(first.kernels)}," if first.kernels else "")
    others = f" There are {len(result.faults)} separate faults." if result.faults[1:] else ""
    return Page("fail", f"{what} is at fault: {first.cause}.{others}", blocks)


def _listings(fault: Fault) -> dict[str, Sequence[str]]:
    before = "Before" if fault.after else "Smallest failing graph"
    return {before: fault.before, "After": fault.after, "Workaround": fault.workaround.splitlines()}


@describe.register
def _extract(result: ExtractResult) -> Page:
    written = ", ".join(str(path) for path in (result.output, result.inputs_folder, result.outputs_folder) if path)
    ports = f"Inputs: {', '.join(result.inputs) or 'none'}. Outputs: {', '.join(result.outputs)}."
    return Page(
        "done", f"Cut out {count(len(result.nodes), 'node')}.", [ports, *result.notes, written and f"Wrote {written}."]
    )


def tensor_tables(tensors: Sequence[TensorFigures], brief: int) -> Iterator[Table]:
    def own(each: TensorFigures) -> float:
        return math.inf if each.own_sqnr_db is None else each.own_sqnr_db

    worst = sorted((each for each in tensors if own(each) < math.inf), key=own)[:brief]
    columns = ("Node", "Op", "Own", "With inherited")
    yield Table("Largest own errors", columns, [(t.node, t.op, db(t.own_sqnr_db), db(t.sqnr_db)) for t in worst])
    rows = [(t.node, t.op, t.name, db(t.own_sqnr_db), *_cells(t), spell(t.peak)) for t in tensors]
    yield Table("Tensors", ("Node", "Op", "Tensor", "Own", *_COLUMNS, "Peak"), rows, brief=0)


@describe.register
def _run(result: RunResult) -> Page:
    written = f"Wrote {count(len(result.files), 'file')} to {result.files[0].parent}." if result.files else ""
    return Page(
        "done", f"Ran {count(result.samples, 'sample')} on the {result.backend} backend.", [*result.notes, written]
    )


@describe.register
def _inspect(result: InspectResult) -> Page:
    ports = [
        (role, port.name, port.type + ("" if port.shape is None else spell_shape(port.shape)))
        for role, group in (("input", result.inputs), ("output", result.outputs))
        for port in group
    ]
    ops = list(result.ops.items())
    blocks: list[Block] = [
        Table("Signature", ("", "Name", "Type"), ports, brief=12),
        "Ops: " + ", ".join(f"{number} {name}" for name, number in ops[:12]) + (", ..." if ops[12:] else "."),
        "Tensors: " + ", ".join(f"{number} {name}" for name, number in result.types.items()) + ".",
        "Constants: " + (", ".join(f"{_bytes(size)} {name}" for name, size in result.weights.items()) or "none") + ".",
        f"Multiply-adds: {result.total_macs:,}; {shares(result.macs)}." if result.total_macs else "",
        *_snapshot(result.snapshot),
        Table("Risky constants", ("Constant", "Why"), [(each.name, each.problem) for each in result.risky_constants]),
        Table(f"Not for {result.target}", ("Node", "Why"), [(each.name, each.problem) for each in result.violations]),
        *_compute_types(
            [(each.node, f"{each.compute_type} for {each.input_type}", each.why) for each in result.compute_types]
        ),
        Table("All ops", ("Op", "Nodes"), [(name, str(number)) for name, number in ops], brief=0),
        *result.notes,
    ]
    headline = f"{count(sum(result.ops.values()), 'node')} at opset {result.opset}"
    if result.violations:
        return Page(
            "fail", f"{headline}, with {count(len(result.violations), 'violation')} of the target's rules.", blocks
        )
    return Page("done", f"{headline}.", blocks)


@describe.register
def _demo(result: DemoResult) -> Page:
    plain = describe(result.plain)
    blocks: list[Block] = [
        "1. With every node in float16, as a plain converter writes it:",
        Page(plain.verdict, plain.headline, plain.blocks[:1]),
        "2. Lowered by lowcast:",
        describe(result.lowered),
    ]
    return Page("done", f"Built a small Transformer and samples for it in {result.folder}.", blocks)


_COLUMNS = ("SQNR", "Cosine", "Largest error", "NaN", "Inf")


def _cells(each: Figures) -> tuple[str, ...]:
    sqnr = "other shape" if each.wrong_shapes else db(each.sqnr_db)
    return sqnr, fixed(each.cosine), spell(each.largest_error), f"{each.nans:,}", f"{each.infs:,}"


def _outputs(outputs: Sequence[Figures], brief: int = 8) -> Table:
    rows = [(each.name, *_cells(each), "-" if each.top1 is None else percent(each.top1)) for each in outputs]
    return Table("Outputs", ("Output", *_COLUMNS, "Top-1"), rows, brief)


def _figures(result: LowerResult | CompareResult) -> str:
    if result.sqnr_db == -math.inf:
        return "an output has NaN, infinity or another shape" if math.isnan(result.cosine or 0) else "pure noise"
    metric = "" if result.metric is None else f", metric {result.metric:.6g}"
    return (
        "identical outputs" if result.sqnr_db == math.inf else f"{db(result.sqnr_db)}, cosine {fixed(result.cosine)}"
    ) + metric


def _bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"
