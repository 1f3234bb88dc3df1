"""Run a model's graphs on a dataset once, and give an evaluator for any one of those graphs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from lowcast.data.folders import ENCODER, MAIN, Configs
from lowcast.evaluate.dataset import Dataset
from lowcast.evaluate.evaluator import Evaluator
from lowcast.evaluate.kinds.lineage import trace_outputs, trace_steps
from lowcast.evaluate.metrics import Metric
from lowcast.evaluate.tasks.choose import task_for
from lowcast.graph.load import Loaded
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.emulator import Emulator
from lowcast.runtime.scripts import Script, Translation
from lowcast.runtime.stepped import RecordedCalls, Remembering, Stepped, play_and_record
from lowcast.runtime.tasks import Executor, Lazy
from lowcast.runtime.workload import GENERATED, SingleCall
from lowcast.support.errors import as_given


@dataclass(frozen=True)
class Evaluation:
    main: Evaluator
    """It has the source's answers. For a model of several graphs, use `of_graph`."""
    script: Script | None = None
    recordings: Mapping[str, RecordedCalls] | None = None

    @classmethod
    def against(
        cls,
        graphs: Mapping[str, Loaded],
        configs: Configs,
        dataset: Dataset,
        emulator: Emulator,
        metric: Metric | None,
        executor: Executor,
    ) -> "Evaluation":
        """Take the answers from these graphs, as this emulator runs them."""
        main = graphs[MAIN]
        if dataset.script is None:
            assert dataset.samples is not None
            run, workload = emulator.later(main.model), SingleCall(dataset.samples)
            lineage = trace_outputs(main.model, emulator, dataset.samples)
            evaluation = cls(Evaluator.against(run, main.label, workload, metric, executor, lineage))
        else:
            evaluation = cls._of_script(dataset.script, graphs, emulator, metric, executor)
        return evaluation.judging(dataset, main.model, configs)

    @classmethod
    def _of_script(
        cls, script: Script, graphs: Mapping[str, Loaded], emulator: Emulator, metric: Metric | None, executor: Executor
    ) -> "Evaluation":
        runners = {}
        for role, graph in graphs.items():
            with as_given(graph.label):
                runners[role] = emulator.for_tasks.open(graph.model)
        recordings = {role: RecordedCalls() for role in graphs}
        answers = play_and_record(script, runners, graphs[MAIN].label, recordings)
        lineage = trace_steps(graphs[MAIN].model, emulator)
        evaluator = Evaluator(Stepped(script, MAIN, recordings[MAIN]), answers, metric, executor, lineage)
        if isinstance(script, Translation):
            script = replace(script, taught=[answer[GENERATED] for answer in evaluator.answers])
        # The recording has grown since the first workload was made, and a workload must not change.
        return cls(evaluator.driven_by(Stepped(script, MAIN, recordings[MAIN])), script, recordings)

    def judging(self, dataset: Dataset, model: ir.Model, configs: Configs) -> "Evaluation":
        """Add the dataset's task and labels."""
        evaluator = self.main
        task = task_for(dataset, model, configs, evaluator.answers, evaluator.workload.labels)
        return replace(self, main=evaluator.judging(task, dataset.labels))

    def of_graph(self, role: str, companions: Mapping[str, Lazy[Runner]]) -> Evaluator:
        """An evaluator that scores the whole model with a candidate in this role, and the others as they are given."""
        if self.script is None or self.recordings is None:
            return self.main
        if ENCODER in companions:
            companions = {**companions, ENCODER: Lazy(Remembering, companions[ENCODER])}
        return self.main.driven_by(Stepped(self.script, role, self.recordings[role], companions))


@dataclass(frozen=True)
class Reference:
    """What a front end has for a lowering to be measured against."""

    evaluation: Evaluation | None
    reachable: bool = True
    """False if the source misses the tolerance before anything is rounded, so that a search is in vain."""
    notes: tuple[str, ...] = ()
