"""The options that users of Paddle's convert_to_mixed_precision know, in lowcast's terms."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowcast.formats.precisions import FULL
from lowcast.graph import walk
from lowcast.graph.schemas import standard_op_types
from lowcast.support.errors import InputError, did_you_mean
from lowcast.support.files import PathLike

_VARIANT = re.compile(r"^legacy_|_with_xshape$|_with_flatten$|_$")  # kernels that the newer format has as one op


@dataclass(frozen=True)
class PaddleOptions:
    input_spec: object = None
    paddle_python: PathLike | None = None
    black_list: Collection[str] = ()
    white_list: Collection[str] = ()
    keep_io_types: bool | None = None

    @property
    def lists(self) -> dict[str, list[str]]:
        given = {"black": self.black_list, "white": self.white_list}
        return {colour: [ops] if isinstance(ops, str) else sorted(map(str, ops or ())) for colour, ops in given.items()}

    def refuse(self) -> None:
        """For a model that is not Paddle's."""
        for given, option, remedy in (
            (self.input_spec is not None, "input_spec", "Leave it out."),
            (self.paddle_python is not None, "--paddle-python", "Leave it out."),
            (self.black_list, "--black-list", "For an ONNX model, use --keep-op."),
            (self.white_list, "--white-list", "For an ONNX model, use --force-op."),
            (self.keep_io_types, "--keep-io-types", "An ONNX model keeps them unless you give --lower-io."),
            (self.keep_io_types is not None, "--no-keep-io-types", "For an ONNX model, use --lower-io."),
        ):
            if given:
                raise InputError(f"{option} is only for Paddle models. {remedy}")

    def lowers_io(self, lower_io: bool, *, has_halves: bool) -> bool:
        """Whether the inputs and outputs take the 16-bit type. A quantised result may have none."""
        if lower_io and self.keep_io_types:
            raise InputError("--keep-io-types and --lower-io ask for opposite things. Leave one out.")
        return lower_io or (self.keep_io_types is False and has_halves)


@dataclass(frozen=True)
class Listed:
    """The nodes that the lists stand for."""

    kept: frozenset[str]
    forced: frozenset[str]
    notes: tuple[str, ...]

    def pins(self, ladder: str) -> dict[str, str]:
        """The precision of each node, in a lowering to that ladder."""
        return dict.fromkeys(self.kept, FULL) | dict.fromkeys(self.forced, ladder)


def resolve_lists(
    options: PaddleOptions,
    model: ir.Model,
    owners: Mapping[str, str],
    kernels: Mapping[str, str],
    known: Collection[str],
) -> Listed:
    """`owners` has each node's Paddle op, and `kernels` the newer name of each listed op, as Paddle translates it."""
    types = {walk.name_of(node): node.op_type for node in walk.nodes(model.graph)}
    nodes: dict[str, set[str]] = {"black": set(), "white": set()}
    notes = []
    for colour, names in options.lists.items():
        for name in names:
            bare = name.removeprefix("pd_op.")
            meant = {_VARIANT.sub("", each) for each in (bare, kernels[name])}
            found = {node for node in types if owners.get(node) in meant or types[node] == name}
            if not found and bare not in known and name not in standard_op_types():
                hint = did_you_mean(bare, [*standard_op_types(), *known])
                raise InputError(f"Neither Paddle nor ONNX has an op '{name}', which the {colour} list names.{hint}")
            if not found:
                notes.append(f"No node comes from {name}, so it has no effect in the {colour} list.")
            nodes[colour] |= found
    if both := sorted(nodes["black"] & nodes["white"]):
        others = f" and {len(both) - 1} more" if both[1:] else ""
        notes.append(f"Both lists cover '{both[0]}'{others}. The white list wins, as it does in Paddle.")
    return Listed(frozenset(nodes["black"] - nodes["white"]), frozenset(nodes["white"]), tuple(notes))
