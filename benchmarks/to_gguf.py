"""Write a Llama or GPT-2 model from the Hugging Face hub as a float32 GGUF file, which llama.cpp's tools start from.

    python to_gguf.py REPOSITORY OUTPUT.gguf

It needs transformers, PyTorch and gguf.
"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}
_WORD_SPLITTERS = {"llama": "smollm", "gpt2": "gpt-2"}


def add_sizes(writer: gguf.GGUFWriter, config: PretrainedConfig) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def add_vocabulary(writer: gguf.GGUFWriter, repository: str, model_type: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        AutoTokenizer.from_pretrained(repository).save_pretrained(folder)
        tokens, _, kinds = zip(*gguf.BpeVocab(Path(folder)).all_tokens(), strict=True)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_WORD_SPLITTERS[model_type])
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def laid_out(name: str, weight: np.ndarray, config: PretrainedConfig) -> np.ndarray:
    """GPT-2 stores its matrices transposed. Llama rotates a head's two halves, and llama.cpp its neighbouring pairs."""
    if config.model_type == "gpt2" and ".h." in name:
        return weight.T
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        halves = np.arange(len(weight)).reshape(-1, 2, config.head_dim // 2)
        return weight[halves.transpose(0, 2, 1).ravel()]
    return weight


def write(repository: str, output: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(repository, dtype="float32")
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    writer = gguf.GGUFWriter(output, config.model_type)
    add_sizes(writer, config)
    add_vocabulary(writer, repository, config.model_type)
    for name, parameter in model.named_parameters():  # which lists a tied table once
        weight = np.ascontiguousarray(laid_out(name, parameter.detach().numpy(), config))
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
