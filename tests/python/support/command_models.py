"""The words, tokenizer and options with which the commands are tested."""

import copy

import tokenizers
import torch
import transformers

import needlefish as nf

CPU = ("--device", "cpu")
WORDS = [f"[w{index}]" for index in range(64)]
TOKENS = torch.randint(2, 64, (41,), generator=torch.Generator().manual_seed(0))
PLAIN = ("[w0]", "[w5]", "[w9]")  # The unknown word and the prompt.
CODES, SPELLED = "\x1b[2J\x07\x9b\u202e", r"\x1b[2J\x07\x9b\u202e"


def make_tokenizer(words=WORDS, start=False):
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[w0]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if start:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="[w1] $A", special_tokens=[("[w1]", 1)]
        )
    bos_token = "[w1]" if start else None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos_token)


def rounded(model, scheme):
    """An ordinary float model with the scheme's values."""
    model = copy.deepcopy(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = nf.quantize(layer.weight, scheme).dequantize()
    return model
