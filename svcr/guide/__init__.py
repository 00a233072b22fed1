"""The untrained scorer: a vision-language model's matches, and rules about boxes. It reads no files."""
