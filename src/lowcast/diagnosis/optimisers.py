"""Which of ONNX Runtime's optimisers bring a fault in, and how to open a session without them."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from lowcast.diagnosis.finding import spell_nodes
from lowcast.diagnosis.locate import Located
from lowcast.diagnosis.trials import Case
from lowcast.graph.ops import only_moves
from lowcast.runtime.backends.hosted import HostedOrt
from lowcast.support import progress
from lowcast.support.bisection import minimal_subset

# Its log names only the transformer that holds them. A name that a release lacks is ignored.
# fmt: off
INNER_RULES = (
    "CastChainElimination", "CastElimination", "ClipQuantRewrite", "ConvAddFusion", "ConvBNFusion", "ConvMulFusion",
    "DivMulFusion", "EliminateDropout", "EliminateIdentity", "EliminateSlice", "ExpandElimination", "FuseReluClip",
    "GemmSumFusion", "GemmTransposeFusion", "LabelEncoderFusion", "MatMul_BatchNormalization_Fusion",
    "NoopElimination", "NotWhereFusion", "Pad_Fusion", "PreShapeNodeElimination", "ReluQuantRewrite",
    "UnsqueezeElimination",
)
# fmt: on
_HOLDER = "_RuleBasedTransformer"
NO_SATURATION = {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class Blame:
    passes: tuple[str, ...]
    after: tuple[str, ...]
    """The reproducer's nodes as the runtime runs them."""
    kernels: tuple[str, ...]
    """The op types that only the optimised graph has."""
    cure: HostedOrt


def blame(located: Located, runtime: HostedOrt) -> Blame | None:
    """None if the fault is there with every optimisation off."""
    case, literal = located.failure.case, runtime.variant(optimise=False)
    if case.on(literal) is not None:
        return None
    progress.announce("Switching optimisers off")
    after = _optimised(case, runtime)
    changed = runtime.optimisers
    case.on(runtime.variant(disabled=list(changed)))  # a failed load logs only those before the failure
    changed = {**changed, **{name: False for name in runtime.optimisers if name not in changed}}
    known = [each for name in changed for each in ((*INNER_RULES, name) if name.endswith(_HOLDER) else (name,))]
    holders_fired = any(fired and name.endswith(_HOLDER) for name, fired in changed.items())
    fired = [name for name in dict.fromkeys(known) if changed.get(name, holders_fired)]
    ordered = list(dict.fromkeys([*fired, *known]))

    passes = _fewest(fired, ordered, lambda names: case.on(runtime.variant(disabled=names)) is None)
    if passes is not None and located.still_fails(runtime.variant(disabled=passes)):
        # In the whole model, others step in once those are off.
        passes = _fewest([], [*passes, *(name for name in ordered if name not in passes)], _cures(located, runtime))
    old = {node.op_type for node in case.nodes}
    new = [node.op_type for node in after if node.op_type not in old and not only_moves(node)]
    return Blame(
        tuple(sorted(passes or (), key=known.index)),
        spell_nodes(after),
        tuple(dict.fromkeys(new)),
        runtime.variant(disabled=passes) if passes else literal,
    )


def _cures(located: Located, runtime: HostedOrt) -> Callable[[list[str]], bool]:
    return lambda names: not located.still_fails(runtime.variant(disabled=names))


def _fewest(likely: list[str], ordered: list[str], cures: Callable[[list[str]], bool]) -> list[str] | None:
    """One alone if it will do, and then the earliest, since later passes only act on what it wrote."""
    if (single := next((name for name in likely if cures([name])), None)) is not None:
        return [single]
    return minimal_subset(ordered, cures) if cures(ordered) else None


def _optimised(case: Case, runtime: HostedOrt) -> list[ir.Node]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimised.onnx"
        case.on(runtime.variant(dump=path))
        return list(ir.load(path).graph) if path.exists() else []
