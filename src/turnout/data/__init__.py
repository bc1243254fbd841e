"""Text for every command: files, tokenizers, token windows and perplexity."""
