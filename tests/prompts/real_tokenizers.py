"""Tiny Llamas with real tokenizers, read from their makers' packages."""

import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.tiny import save_tiny

# Installed apart, with `pip install --no-deps --target`, since it asks for an older numpy.
MISTRAL_COMMON = Path(sys.prefix, "share", "mistral-common")


def _shipped(package, file):
    found = next(iter(distributions(name=package, path=[str(MISTRAL_COMMON), *sys.path])), None)
    if found is None:
        pytest.skip(f"{package} is not installed")
    return Path(found.locate_file(file))


def _weights(folder, vocabulary):
    save_tiny(folder, vocab_size=vocabulary, num_hidden_layers=2, hidden_size=16)
    for file in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        file.unlink()


def save_sentencepiece(folder, collapses_blanks=False):
    """With `collapses_blanks`, the SentencePiece model has OpenLLaMA's setting."""
    source = _shipped("mistral-common", "mistral_common/data/tokenizer.model.v1")
    _weights(folder, 32000)
    proto = ModelProto.FromString(source.read_bytes())
    proto.normalizer_spec.remove_extra_whitespaces = collapses_blanks
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    return folder


def save_llama3(folder):
    source = _shipped("llama-models", "llama_models/llama3/tokenizer.model")
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    backend = TikTokenConverter(str(source), extra_special_tokens=[bos, eos]).converted()
    backend.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=False),
            processors.TemplateProcessing(
                single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
            ),
        ]
    )
    _weights(folder, backend.get_vocab_size())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)
    tokenizer.save_pretrained(folder)
    return folder
