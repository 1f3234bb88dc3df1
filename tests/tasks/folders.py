"""Small model folders with the files, inputs and outputs that the usual exporters give them."""

import json
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import models as small
from tests.models import graph, normal

WORDS = ["[PAD]", "[START]", "[END]", "[UNK]", *(f"w{index}" for index in range(60))]
START, END = 1, 2
WIDTH = 64
CACHE = "past_key_values.0.key"


def sentence(length):
    return " ".join(small.rng.choice(WORDS[4:], length))


def write(folder, files):
    folder = Path(folder)
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, onnx.ModelProto):
            onnx.save(contents, folder / name)
        else:
            (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return folder


def tokenizer():
    made = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(WORDS[:3])
    made.post_processor = processors.TemplateProcessing("[START] $A", "[START] $A $B:1", [("[START]", START)])
    return made.to_str()


def renamed(model, **names):
    """The text syntax has no dots in names."""
    for each in small.judge.graphs(model.graph):
        for value in (*each.input, *each.output):
            value.name = names.get(value.name, value.name)
        for node in each.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
    return model


def classifier(folder="classifier"):
    text = """(int64[b,t] input_ids, int64[b,t] attention_mask) => (float[b,3] logits) {
        e = Gather(table, input_ids)  m = Cast<to=1>(attention_mask)  m3 = Unsqueeze(m, last)  kept = Mul(e, m3)
        pooled = ReduceMean<axes=[1], keepdims=0>(kept)  h = MatMul(pooled, w)  t = Tanh(h)  logits = MatMul(t, v) }"""
    weights = {"table": normal(len(WORDS), WIDTH), "w": normal(WIDTH, WIDTH, scale=0.3), "v": normal(WIDTH, 3)}
    config = {"architectures": ["ToyForSequenceClassification"], "id2label": {0: "BAD", 1: "SO SO", 2: "GOOD"}}
    return write(
        folder, {"model.onnx": graph(text, last=[2], **weights), "config.json": config, "tokenizer.json": tokenizer()}
    )


def _decoder_nodes(suffix="", past=True, context=False):
    """One head of causal attention over a cache of keys, and a head that is tied to the table."""
    keys = "keys# = Concat<axis=2>(past, k#)" if past else "keys# = Identity(k#)"
    heard = "heard# = Add(e#, context#)" if context else "heard# = Identity(e#)"
    return f"""e# = Gather(table, input_ids)  {heard}  x# = Unsqueeze(heard#, one)  k# = MatMul(x#, wk)  {keys}
        kt# = Transpose<perm=[0,1,3,2]>(keys#)  s# = MatMul(x#, kt#)  ss# = Mul(s#, gentle)
        total# = Shape<start=2, end=3>(keys#)  new# = Shape<start=1>(input_ids)  gap# = Sub(total#, new#)
        first# = Add(gap#, one)  offset# = Squeeze(first#)  size# = Concat<axis=0>(new#, total#)
        far# = Expand(never, size#)  mask# = Trilu(far#, offset#)  masked# = Add(ss#, mask#)  p# = Softmax(masked#)
        a# = MatMul(p#, keys#)  r# = Add(x#, a#)  h# = MatMul(r#, wo)  t# = Tanh(h#)  flat# = Squeeze(t#, one)
        head# = Transpose(table)  logits# = MatMul(flat#, head#)""".replace("#", suffix)


def _decoder_weights():
    matrices = {"wk": normal(WIDTH, WIDTH, scale=0.15), "wo": normal(WIDTH, WIDTH, scale=0.15)}
    return {"table": normal(len(WORDS), WIDTH, scale=0.5), **matrices, "one": [1], "gentle": 0.1, "never": -1e4}


def language_model(folder="language", *, genai=False):
    head = "size" if genai else WIDTH
    text = f"""(int64[b,t] input_ids, int64[b,n] attention_mask, float[b,1,p,{head}] past)
        => (float[b,t,{len(WORDS)}] logits, float[b,1,n,{head}] keys) {{ {_decoder_nodes()} }}"""
    model = renamed(graph(text, **_decoder_weights()), past=CACHE, keys="present.0.key")
    if not genai:
        config = {"architectures": ["ToyForCausalLM"], "eos_token_id": END, "max_position_embeddings": 64}
        return write(folder, {"model.onnx": model, "config.json": config, "tokenizer.json": tokenizer()})
    decoder = {"filename": "model.onnx", "head_size": WIDTH}
    config = {"model": {"decoder": decoder, "eos_token_id": END, "context_length": 64}}
    folder = write(folder, {"genai_config.json": config, "tokenizer.json": tokenizer()})
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return folder


def speech_model(folder="speech", *, merged=True, parts=True):
    """A tenth of a second of audio is ten frames, whose mean the decoder hears at every step."""
    encoder = graph(
        f"""(float[b,8,100] input_features) => (float[b,100,{WIDTH}] last_hidden_state) {{
        x = Transpose<perm=[0,2,1]>(input_features)  h = MatMul(x, w)  last_hidden_state = Tanh(h) }}""",
        w=normal(8, WIDTH),
    )
    weights = _decoder_weights() | {"wc": normal(WIDTH, WIDTH, scale=0.2)}
    listen = """mean# = ReduceMean<axes=[1]>(encoder_hidden_states)  context# = MatMul(mean#, wc)
        cross# = Unsqueeze(context#, one)"""
    first_nodes = f"{listen.replace('#', '0')} {_decoder_nodes('0', past=False, context=True)}"
    later_nodes = f"context1 = Squeeze(past_cross, one) {_decoder_nodes('1', context=True)}"
    ids, states = "int64[b,t] input_ids", f"float[b,f,{WIDTH}] encoder_hidden_states"
    caches = f"float[b,1,p,{WIDTH}] past, float[b,1,c,{WIDTH}] past_cross"

    def gives(suffix, cross=True):
        outputs = f"float[b,t,{len(WORDS)}] logits#, float[b,1,n,{WIDTH}] keys#"
        return (outputs + (f", float[b,1,m,{WIDTH}] cross#" if cross else "")).replace("#", suffix)

    def named(text, suffix, **more):
        names = {"past": "past_key_values.0.decoder.key", "past_cross": "past_key_values.0.encoder.key"}
        names |= {f"keys{suffix}": "present.0.decoder.key", f"cross{suffix}": "present.0.encoder.key"}
        return renamed(graph(text, **weights, **more), **names, **{f"logits{suffix}": "logits"})

    config = {
        "is_encoder_decoder": True,
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "max_target_positions": 12,
    }
    audio = {"sampling_rate": 8000, "feature_size": 8, "chunk_length": 1, "n_fft": 160, "hop_length": 80}
    files = {"encoder_model.onnx": encoder, "config.json": config, "preprocessor_config.json": audio}
    if parts:
        files["decoder_model.onnx"] = named(f"({ids}, {states}) => ({gives('0')}) {{ {first_nodes} }}", "0")
        files["decoder_with_past_model.onnx"] = named(
            f"({ids}, {caches}) => ({gives('1', False)}) {{ {later_nodes} }}", "1"
        )
    if merged:
        files["decoder_model_merged.onnx"] = named(
            f"""({ids}, {states}, {caches}, bool[1] use_cache_branch) => ({gives("")}) {{
            logits, keys, cross = If(use_cache_branch) <
                then_branch = later () => ({gives("1")}) {{ {later_nodes}  cross1 = Identity(nothing) }},
                else_branch = first () => ({gives("0")}) {{ {first_nodes} }}> }}""",
            "",
            nothing=np.zeros((0, 1, 1, WIDTH), np.float32),
        )
    return write(folder, files | {"tokenizer.json": tokenizer()})


def clips(folder="clips", count=8):
    import soundfile

    folder = write(
        folder, {"metadata.csv": "file_name,text\n" + "".join(f"{i}.wav,{sentence(5)}\n" for i in range(count))}
    )
    for index in range(count):
        tone = np.sin(np.arange(6000) * small.rng.uniform(0.1, 2.5)) * 0.3
        soundfile.write(folder / f"{index}.wav", tone + normal(6000, scale=0.01), 8000)
    return folder


def with_changed_weight(source, folder, name, change, file="model.onnx"):
    """A copy of a folder in which one constant has been passed through a function."""
    import shutil

    shutil.copytree(source, folder)
    model = onnx.load(Path(source, file))
    for tensor in model.graph.initializer:
        if tensor.name == name:
            tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    onnx.save(model, Path(folder, file))
    return Path(folder)
