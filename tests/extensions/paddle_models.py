"""Save the test models with real Paddle, each with samples and what Paddle's eager mode gives for them in float32.

    python paddle_models.py FOLDER

Run it with Paddle 2 first, since only that can save float16 on a CPU, and then with Paddle 3. Nothing is downloaded.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import InputSpec

rng = np.random.default_rng(0)


class TextAndImage(nn.Layer):
    def __init__(self, width=64):
        super().__init__()
        self.words, self.places = nn.Embedding(100, width), nn.Embedding(64, width)
        self.patches = nn.Conv2D(3, width, 8, stride=8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 2 * width, activation="gelu"), 2)
        self.head = nn.Linear(width, 5)

    def forward(self, ids, image):
        text = self.words(ids) + self.places(paddle.arange(paddle.shape(ids)[1]))
        # Once the layer is cast to float16, this makes the concat mix two types.
        patches = self.patches(image).flatten(2).transpose([0, 2, 1]).astype("float32")
        padding = paddle.concat([ids < 10, paddle.zeros_like(patches[:, :, 0], "bool")], axis=1)
        mask = padding.astype("float32").unsqueeze([1, 2]) * -1e9
        states = self.encoder(paddle.concat([text, patches], axis=1), mask)
        return self.head(states[:, 0]), states

    @staticmethod
    def specs(dtype="float32"):
        return [InputSpec([None, None], "int64", "ids"), InputSpec([None, 3, 32, 32], dtype, "image")]

    @staticmethod
    def samples():
        sizes = [(1 + index % 3, 5 + 3 * index) for index in range(8)]
        return [{"ids": rng.integers(0, 100, size), "image": normal(size[0], 3, 32, 32)} for size in sizes]


class Mixed(nn.Layer):
    """Its first layer may be cast to 16 bits, and the rest stays float32."""

    def __init__(self):
        super().__init__()
        self.narrow, self.norm, self.wide = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, x):
        hidden = self.narrow(x)
        hidden = hidden + paddle.full([32], 0.5, hidden.dtype)
        return self.wide(self.norm(hidden.astype("float32")))


class Awkward(nn.Layer):
    """paddle2onnx 2.1 alone refuses or changes each of these ops under Paddle 3.3."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 4, 3)

    def forward(self, x):
        x = functional.interpolate(functional.leaky_relu(self.conv(x), 0.2), scale_factor=2)
        x = functional.softplus(functional.pad(x, [1, 1, 1, 1], value=0.5))
        return x, x.mean()


class Function(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(16, 4), function

    def forward(self, x):
        return self.function(self.linear(x))


def noisy(x):
    return x + paddle.rand([4])


def unexportable(x):
    return paddle.digamma(functional.relu(x))


def normal(*shape):
    """Values that float16 and bfloat16 hold exactly, so that a narrow input loses nothing."""
    return (np.round(rng.standard_normal(shape) * 32) / 32).astype(np.float32)


def resnet18():
    model = paddle.vision.models.resnet18(pretrained=False)
    for norm in (part for part in model.sublayers() if isinstance(part, nn.BatchNorm2D)):
        for statistic in (norm._variance, norm.weight):
            statistic.set_value(rng.uniform(0.5, 1.5, statistic.shape).astype(np.float32))
        norm._mean.set_value(normal(*norm._mean.shape) / 4)
    return model


def record(layer, folder, samples):
    layer.eval()
    for name in ("samples", "expected"):
        (folder / name).mkdir(parents=True)
    for index, sample in enumerate(samples):
        outputs = layer(*map(paddle.to_tensor, sample.values()))
        np.savez(folder / "samples" / f"{index}.npz", **sample)
        np.savez(folder / "expected" / f"{index}.npz", *(each.numpy() for each in paddle.utils.flatten(outputs)))


def save(layer, folder, shape, *, half=None, part=None):
    """`part` of the layer, or all of it, is saved in the type `half`, as is the input."""
    if half:
        (part or layer).to(dtype=half).to(dtype="float32")
    record(layer, folder, [{"x": normal(2, *shape)} for _ in range(3)])
    if half:
        (part or layer).to(dtype=half)
    paddle.jit.save(layer, str(folder / "inference"), [InputSpec([None, *shape], half or "float32", "x")])


def with_paddle2(root):
    save(resnet18(), root / "resnet18_half", (3, 64, 64), half="float16")
    save(mixed := Mixed(), root / "mixed", (16,), half="float16", part=mixed.narrow)
    save_as_before_scalars(root / "oldest")


def save_as_before_scalars(folder):
    """As early Paddles did: `shape[0]` is a vector of one, and each parameter has a file beside `__model__`."""
    paddle.enable_static()
    program, executor = paddle.static.Program(), paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.program_guard(program, start := paddle.static.Program()):
        x = paddle.static.data("x", [None, 4, 4], "float32")
        batch = paddle.shape(x)[0]
        y = paddle.static.nn.fc(paddle.round(x.reshape([batch, 16]) * 1.01), 4)
    batch.desc.set_shape([1])
    executor.run(start)
    for name in ("samples", "expected"):
        (folder / name).mkdir(parents=True)
    np.savez(folder / "samples" / "0.npz", **(sample := {"x": normal(2, 4, 4)}))
    np.savez(folder / "expected" / "0.npz", *executor.run(program, sample, [y]))
    (folder / "__model__").write_bytes(paddle.static.serialize_program([x], [y], program=program))
    paddle.static.save_vars(executor, str(folder), program, vars=program.all_parameters())


def with_paddle3(root):
    save(resnet18(), root / "resnet18", (3, 64, 64))
    record(both := TextAndImage(), root / "text_and_image", both.samples())
    paddle.jit.save(both, str(root / "text_and_image" / "model"), both.specs())
    save(mixed := Mixed(), root / "bfloat16", (16,), half="bfloat16", part=mixed.narrow)
    save(Awkward(), root / "awkward", (3, 8, 8))
    for function in (noisy, unexportable):
        save(Function(function), root / function.__name__, (16,))
    if (root / "mixed").exists():
        translate(root / "mixed", root / "mixed_json")


def translate(old, new):
    """The float16 program in the newer format, as Paddle's translator writes it."""
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("*.pdmodel"))
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        program = paddle.static.deserialize_program((old / "inference.pdmodel").read_bytes())
        program = paddle.pir.translate_to_pir(program.desc)
    paddle.base.core.serialize_pir_program(program, str(new / "inference.json"))


if __name__ == "__main__":
    paddle.seed(0)
    (with_paddle2 if paddle.__version__.startswith("2.") else with_paddle3)(Path(sys.argv[1]))
