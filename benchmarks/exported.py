"""Models as optimisers and exporters write them: fused ops, a tied table, and branches that share their weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from benchmarks import judge
from benchmarks.common import EXPORTED, feeds, main


def exported(zoo: Path, models: Sequence[str], scratch: Path) -> Iterator[list[str]]:
    import lowcast

    output = scratch / "lowered.onnx"
    for name in models:
        source, data = zoo / name / "model.onnx", feeds(zoo / name / "test")
        golden = judge.run(onnx.load(source), data)
        for precision, stored in (("fp16", "float16"), ("int8", "int8")):
            result = lowcast.lower(source, output, precision=precision, data=zoo / name / "calib")
            decibels, cosine = judge.agreement(golden, judge.run(onnx.load(output), data, optimise=True))
            size = judge.size(output) / judge.size(source)
            share = result.macs.get(stored, 0)
            yield [name, precision, result.verdict, f"{size:.3f}", f"{share:.1%}", f"{decibels}", f"{cosine:.4f}"]


TABLES = {"exported": (exported, ("Model", "Precision", "Verdict", "Size", "Lowered", "dB in ORT", "Cosine in ORT"))}

if __name__ == "__main__":
    main(__doc__, TABLES, EXPORTED)
