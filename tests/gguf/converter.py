"""Runs llama.cpp's converter once for each line of standard input, and imports its libraries only once.

It has a process of its own, because it brings its own version of the `gguf` package.
"""

import json
import os
import sys
import traceback


def convert(log: str, arguments: list[str], pre_tokenizer: str) -> None:
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from gguf import SpecialVocab

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    recognise = TextModel.get_vocab_base_pre

    def recognise_any(self, tokenizer):  # it knows pre-tokenizers by a hash of published models' tokens
        try:
            return recognise(self, tokenizer)
        except NotImplementedError:
            return pre_tokenizer

    def add_with_merges(self, *arguments, add=SpecialVocab.add_to_gguf, **options):
        if self.load_merges and not self.merges:  # llama.cpp loads no BPE without, so one never applies
            self.merges = ["<none> <none>"]
        add(self, *arguments, **options)

    TextModel.get_vocab_base_pre, SpecialVocab.add_to_gguf = recognise_any, add_with_merges
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    convert_hf_to_gguf.main()


if __name__ == "__main__":
    import convert_hf_to_gguf  # noqa: F401
    from transformers import AutoTokenizer  # noqa: F401

    for line in sys.stdin:
        if not (child := os.fork()):  # flags change the converter's classes for good
            try:
                convert(*json.loads(line))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
