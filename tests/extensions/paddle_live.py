"""Lower live layers in a Python that has both lowcast and Paddle, and write what came of it to FOLDER/facts.json.

python paddle_live.py PADDLE_SITE_PACKAGES FOLDER
"""

import json
import sys
from pathlib import Path

sys.path.append(sys.argv[1])  # last, so that lowcast keeps its own onnx

import paddle
from paddle import nn
from paddle.static import InputSpec
from paddle_models import TextAndImage, normal, record

import lowcast


class Decorated(nn.Layer):
    """It carries its own specs, a computed weight and a cast to float16."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.utils.weight_norm(nn.Linear(16, 8)), nn.Linear(8, 4)

    @paddle.jit.to_static(input_spec=[InputSpec([None, 16], "float32", "features")], full_graph=True)
    def forward(self, x):
        return self.second(self.first(x).astype("float16").astype("float32"))


def state(layer):
    tensors = [(each.name, str(each.dtype), each.numpy().tobytes()) for each in layer.parameters()]
    return tensors, [part.training for part in layer.sublayers(include_self=True)], type(layer.forward)


def complaint(*arguments, **options):
    try:
        lowcast.lower(*arguments, precision="fp16", **options)
    except lowcast.InputError as error:
        return str(error)


def main(folder):
    paddle.seed(0)
    layer = TextAndImage().to(dtype="float16").to(dtype="float32")
    record(layer, folder, layer.samples())
    layer.to(dtype="float16").train()
    before = state(layer)
    result = lowcast.lower(
        layer, folder / "out.onnx", precision="fp16", data=folder / "samples", input_spec=layer.specs("float16")
    )
    decorated = lowcast.lower(Decorated(), precision="fp16", data={"features": normal(4, 16)})
    facts = {
        "verdict": result.verdict,
        "sqnr_db": result.sqnr_db,
        "macs": result.macs,
        "masks": list(result.plan.masks),
        "unchanged": state(layer) == before,
        "decorated": decorated.verdict,
        "no_spec": complaint(layer),
        "wrong_spec": complaint(layer, input_spec=layer.specs()[:1]),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[2]))
