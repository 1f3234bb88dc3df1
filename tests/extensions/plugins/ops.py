"""One model with every op that plugins are most wanted for, each on its own branch."""

import numpy as np

from tests.models import graph, normal, rng

GROUP = ["scaled_Mul", "soft_Softmax", "grouped_ReduceSum"]
SINGLES = ["ScatterElements", "ScatterND", "GatherND", "OneHot", "CumSum", "Resize", "ReduceMax", "TopK"]


def model(real="float"):
    text = f"""({real}[n,4,6,8] x, int64[n,2,6,8] along, {real}[n,2,6,8] news, int64[n,5,2] at, {real}[n,5,6,8] rows,
        int64[n,7] ids) => ({real}[n,4,6,8] se, {real}[n,4,6,8] snd, {real}[n,5,6,8] gnd, {real}[n,7,10] hot,
        {real}[n,4,6,8] sums, {real}[n,4,12,20] big, {real}[n,6,8] top, {real}[n,4,6] grouped,
        {real}[n,4,2,8] best, int64[n,4,2,8] places) {{
        se = ScatterElements<axis=1>(x, along, news)  snd = ScatterND(x, at, rows)  gnd = GatherND(x, at)
        hot = OneHot(ids, depth, values)  sums = CumSum<reverse=1>(x, two)  big = Resize<mode="linear">(x, , scales)
        top = ReduceMax<axes=[1], keepdims=0>(x)  best, places = TopK<axis=2>(x, pair)
        scaled = Mul(x, gains)  soft = Softmax<axis=2>(scaled)  grouped = ReduceSum<keepdims=0>(soft, last) }}"""
    dtype = np.float32 if real == "float" else np.float16
    constants = {"values": np.array([-1, 2], dtype), "gains": np.linspace(0.5, 2, 48).reshape(6, 8).astype(dtype)}
    return graph(text, depth=10, two=2, scales=np.float32([1, 1, 2, 2.5]), last=[3], pair=[2], **constants)


def sample(batch):
    return {
        "x": normal(batch, 4, 6, 8),
        "along": rng.integers(-4, 4, (batch, 2, 6, 8)),
        "news": normal(batch, 2, 6, 8),
        "at": (at := rng.integers(0, [batch, 4], (batch, 5, 2))),
        "rows": normal(batch, 4, 6, 8)[at[..., 0], at[..., 1]],  # runtimes may take repeated indices in any order
        "ids": rng.integers(-10, 10, (batch, 7)),
    }
