"""Writes gpt-oss's tokenizer.json from the Harmony library's vocabulary, in vLLM's environment."""

import sys
from pathlib import Path

from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

FIRST_SPECIAL, VOCABULARY_SIZE = 199_998, 200_019

encoding, letters = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS), bytes_to_unicode()
vocabulary = {
    "".join(letters[byte] for byte in encoding._inner.decode_bytes([token])): token
    for token in range(FIRST_SPECIAL)
}
# In tiktoken's form of BPE, any two tokens merge if together they are one, and the lowest id goes first.
merges = [
    (word[:at], word[at:])
    for word in vocabulary
    for at in range(1, len(word))
    if word[:at] in vocabulary and word[at:] in vocabulary
]
tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
tokenizer.add_special_tokens([encoding.decode([token]) for token in range(FIRST_SPECIAL, VOCABULARY_SIZE)])
draft = Path(sys.argv[1] + ".part")
tokenizer.save(str(draft), pretty=False)
draft.rename(sys.argv[1])
