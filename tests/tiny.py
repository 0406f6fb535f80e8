"""Tiny seeded checkpoints that stand in for real ones.

`load_model(tiny_folder())` and `AutoModelForCausalLM.from_pretrained(tiny_folder())` read the
same files. " Sports" and " Negative" are several tokens; " World" and " Positive" are one.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEXTS = [
    "Classify the news articles into the categories of World, Business, and Technology.\n\n",
    "Article: The team won the final game of the season, and the fans sang in the streets.\n",
    "Article: Prices of oil fell on Monday as the bank said that it would not cut its rates.\n",
    "Review: a good film with a bad ending, but it is very funny and we were moved by it.\n",
    "Question: What is the name of the river that runs through this city?\n",
    "Hypothesis: They have a new theory.\nPremise: He was not there for an hour or more.\n",
    "Answer: World\n\n",
    "Sentiment: Positive\n\n",
    "user\nassistant\nsystem\n true false positive negative ports ative",
]
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
FAMILY_SETTINGS = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global"], 3]], "num_layers": 3},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {},
    "gemma2": GROUPED | {"query_pre_attn_scalar": 8},
    "gemma3_text": GROUPED | {"query_pre_attn_scalar": 8},
}


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,  # more than the texts can fill, so each of their words is one token
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer.to_str()


def tiny_tokenizer(bos=False):
    backend = Tokenizer.from_str(_trained())
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL_TOKENS[2:],
        chat_template=("{{ bos_token }}" if bos else "") + CHAT_TEMPLATE,
    )


def save_tiny(folder, family="llama", bos=False, seed=0, **config):
    """`family` is a transformers model type, and `config` overrides its settings."""
    tokenizer = tiny_tokenizer(bos)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    settings = SIZES | ids | FAMILY_SETTINGS.get(family, GROUPED) | config
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    _randomize(model, seed)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def _randomize(model, seed):
    """Large weights make attention sharp, so that hiding a key shows in the scores."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:  # norms and biases, around their usual values
            parameter.add_(0.2 * noise)
        else:
            scale = 1.5 if "q_proj" in name or "k_proj" in name or "embed" in name else 1.0
            parameter.copy_(scale * noise / parameter.shape[-1] ** 0.5)


def tiny_folder(family="llama", bos=False, **config):
    """Saved once per process and shared: a test that edits files calls `save_tiny` itself."""
    return _saved(family, bos, json.dumps(config, sort_keys=True))


@cache
def _saved(family, bos, config):
    root = tempfile.mkdtemp(prefix="mechtask-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return save_tiny(Path(root, f"tiny-{family}"), family, bos, **json.loads(config))
