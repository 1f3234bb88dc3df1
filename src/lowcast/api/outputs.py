"""The files that `lower` writes: the model or its folder, the plans beside it, and a Paddle model's export."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lowcast.api.bundles import Bundle, OutputFolder
from lowcast.api.lowered import LowerResult
from lowcast.api.shared import check_outputs
from lowcast.data.folders import MAIN
from lowcast.graph.load import Loaded
from lowcast.graph.save import data_path, save
from lowcast.plan.files import arrays_path
from lowcast.support import progress
from lowcast.support.files import PathLike, keep_written, paths_among, same_file, together

_PLAN_SUFFIX = ".plan.json"


def plan_beside(main_plan: Path, role: str) -> Path:
    """Where the plan of another graph of the same model lies, as out.encoder.plan.json does beside out.plan.json."""
    if role == MAIN:
        return main_plan
    return main_plan.with_name(f"{main_plan.name.removesuffix(_PLAN_SUFFIX)}.{role}{_PLAN_SUFFIX}")


@dataclass(frozen=True)
class Outputs:
    model: Path | None = None
    folder: OutputFolder | None = None
    plans: Mapping[str, Path] = field(default_factory=dict)
    """By role. They lie beside a folder and not in it, since they are as large as the weights and do not ship."""
    export: Path | None = None
    """For the float32 export of a Paddle model."""

    @classmethod
    def claim(
        cls, output: PathLike | None, source: Bundle, inputs: list[Path], replayed: object, *, exports: bool
    ) -> "Outputs":
        """Name the files that go with the output, once it is sure that all can be written."""
        if output is None:
            return cls()
        path = Path(output)
        if source.layout is None:
            check_outputs([path, data_path(path)], inputs)
            outputs = cls(path, export=path.with_suffix(".source.onnx") if exports else None)
            main_plan = path.with_suffix(_PLAN_SUFFIX)
        else:
            path = path if path.name not in ("", "..") else path.resolve()
            outputs = cls(path, OutputFolder.claim(path, source, inputs))
            main_plan = path.with_name(path.name + _PLAN_SUFFIX)
        if not any(same_file(main_plan, given) for given in paths_among(replayed)):  # that one stays as it is
            outputs = replace(outputs, plans={role: plan_beside(main_plan, role) for role in source.graphs})
        check_outputs([outputs.export, *outputs.plans.values(), *map(arrays_path, outputs.plans.values())], inputs)
        return outputs

    @property
    def notes(self) -> list[str]:
        return [] if self.folder is None else self.folder.notes

    def write_export(self, source: Loaded) -> None:
        """Write the export before it is checked, so that a fault can be looked for in it after an error.

        Beside an earlier run's model it waits for the new one, since the two must belong together.
        """
        if self.model is None or self.export is None:
            return
        save(source.model, self.export)
        if not self.model.exists():
            keep_written()

    def write(self, whole: LowerResult, graphs: Mapping[str, LowerResult], source: Bundle) -> LowerResult:
        """Write each graph's result, and return the whole model's with its files and its size as stored."""
        if self.model is None:
            return whole
        progress.announce("Writing")
        with together():
            if self.folder is None:
                written = save(whole._model, self.model)
            else:
                written = self.folder.write({role: each._model for role, each in graphs.items()})
            for role, path in self.plans.items():
                graphs[role].plan.save(path)
        size = written / sum(graph.size for graph in source.graphs.values()) if source.files else whole.size
        return replace(whole, size=size, output=self.model, plan_file=self.plans.get(MAIN), export_file=self.export)
