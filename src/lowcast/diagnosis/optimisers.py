"""Faults of ONNX Runtime's optimisers: where they lie, which optimisers bring them in, and how to do without those.

The runtime logs which optimisers change a graph, can switch each off by name, and can save the graph as optimised.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from lowcast.diagnosis.case import Case, failing_on, noise_between
from lowcast.diagnosis.finding import list_nodes
from lowcast.diagnosis.locate import Located
from lowcast.diagnosis.shrink_graph import Parts, shrink_graph
from lowcast.formats.arrays import Tensors
from lowcast.graph import walk
from lowcast.graph.ops import only_moves
from lowcast.runtime.backends.hosted import HostedOrt, Level
from lowcast.support import progress
from lowcast.support.bisection import minimal_subset
from lowcast.support.errors import LaunchError

# The log names only the transformer that holds these rules. A name that a release lacks is ignored.
# fmt: off
_INNER_RULES = (
    "CastChainElimination", "CastElimination", "ClipQuantRewrite", "ConvAddFusion", "ConvBNFusion", "ConvMulFusion",
    "DivMulFusion", "EliminateDropout", "EliminateIdentity", "EliminateSlice", "ExpandElimination", "FuseReluClip",
    "GemmSumFusion", "GemmTransposeFusion", "LabelEncoderFusion", "MatMul_BatchNormalization_Fusion",
    "NoopElimination", "NotWhereFusion", "Pad_Fusion", "PreShapeNodeElimination", "ReluQuantRewrite",
    "UnsqueezeElimination",
)
# fmt: on
_HOLDS_RULES = "_RuleBasedTransformer"
NO_SATURATION = {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class Blame:
    passes: tuple[str, ...]
    """Empty if only switching off all optimisation cures the fault."""
    after: tuple[str, ...]
    """The failing case's nodes as the runtime runs them."""
    kernels: tuple[str, ...]
    """The op types that only the optimised graph has."""
    cure: HostedOrt
    """The runtime with options under which the whole model is free of the fault."""


def locate_rewrite(case: Case, sample: str, runtime: HostedOrt, outputs: Tensors) -> Located | None:
    """If optimising changes the outputs, judge each region that the optimisers rewrite alone, on true inputs."""
    literal = runtime.variant(level="ORT_DISABLE_ALL")
    try:
        unoptimised = literal.open(case.model)(case.sample)
    except LaunchError:
        return None
    change = max(noise_between(unoptimised[name], array) for name, array in outputs.items())
    if not change:
        return None
    parts = Parts(case, failing_on(runtime))
    for region in _rewritten_regions(case, runtime):
        failure = shrink_graph(parts, region) if parts.fail(region) else None
        if failure is not None and failure.case.on(literal) is None:
            return replace(Located.in_whole(failure.case, sample, failure, change), nodes=failure.case.own_nodes)
    return None


def blame_optimisers(located: Located, runtime: HostedOrt) -> Blame | None:
    """Find the fewest optimisers whose removal cures a fault. Returns None if it is there with all of them off."""
    case = located.failure.case
    literal = runtime.variant(level="ORT_DISABLE_ALL")
    if case.on(literal) is not None:
        return None
    if runtime.approximates and case.on(runtime) is None:  # the case's bounds are too wide to show a cure
        return None
    progress.announce("Switching optimisers off")
    optimised = _optimised_nodes(case, runtime)
    fired = _optimisers_of_last_session(case, runtime)
    likely = [name for name in fired if fired[name]]
    ordered = likely + [name for name in fired if not fired[name]]

    def cures_the_case(names: list[str]) -> bool:
        return case.on(runtime.variant(disabled=names)) is None

    def cures_the_model(names: list[str]) -> bool:
        return not located.still_fails(runtime.variant(disabled=names))

    passes = _fewest(likely, ordered, cures_the_case)
    if passes and not cures_the_model(passes):  # in the whole model, others step in once those are off
        passes = _fewest([], list(dict.fromkeys([*passes, *ordered])), cures_the_model)
    written = {node.op_type for node in case.nodes}
    kernels = [node.op_type for node in optimised if node.op_type not in written and not only_moves(node)]
    return Blame(
        passes=tuple(name for name in fired if name in passes),
        after=list_nodes(optimised),
        kernels=tuple(dict.fromkeys(kernels)),
        cure=runtime.variant(disabled=passes) if passes else literal,
    )


def _optimisers_of_last_session(case: Case, runtime: HostedOrt) -> dict[str, bool]:
    """Every optimiser and inner rule in order, and whether it may have changed the case, which has just been run."""
    logged = runtime.optimisers
    # A load that fails logs only the optimisers before the failure, so load once more without those.
    case.on(runtime.variant(disabled=list(logged)))
    logged = logged | {name: False for name in runtime.optimisers if name not in logged}
    any_rule_fired = any(fired for name, fired in logged.items() if name.endswith(_HOLDS_RULES))
    optimisers: dict[str, bool] = {}
    for name, fired in logged.items():
        if name.endswith(_HOLDS_RULES):
            optimisers |= dict.fromkeys(_INNER_RULES, any_rule_fired)
        optimisers[name] = fired
    return optimisers


def _fewest(likely: list[str], ordered: list[str], cures: Callable[[list[str]], bool]) -> list[str]:
    """The earliest likely optimiser that cures alone, or else a minimal set. Empty if all together do not cure."""
    for name in likely:
        if cures([name]):
            return [name]
    return minimal_subset(ordered, cures) if cures(ordered) else []


def _optimised_nodes(case: Case, runtime: HostedOrt, level: Level = "ORT_ENABLE_ALL") -> list[ir.Node]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimised.onnx"
        with suppress(LaunchError):  # the graph may have been saved before the failure
            runtime.variant(dump=path, level=level).open(case.model)(case.sample)
        return list(ir.load(path).graph) if path.exists() else []


def _rewritten_regions(case: Case, runtime: HostedOrt) -> Iterator[list[ir.Node]]:
    """Groups of nodes that are joined by tensors which optimising removes, each with the nodes that feed it.

    The basic level comes first, since the full one may merge its small regions into large ones.
    """
    levels: list[Level] = ["ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"]
    for level in levels:
        kept = {value.name for node in _optimised_nodes(case, runtime, level) for value in node.outputs}
        region_of: dict[ir.Node, set[ir.Node]] = {}
        for node in case.nodes:
            for value in walk.inputs_of(node):
                writer = value.producer()
                if writer is not None and value.name not in kept and not case.is_fixed(writer):
                    joined = region_of.get(writer, {writer}) | region_of.get(node, {node})
                    region_of |= dict.fromkeys(joined, joined)
        for members in dict.fromkeys(map(frozenset, region_of.values())):
            yield [*members, *(feeder for node in members for feeder in node.predecessors())]
