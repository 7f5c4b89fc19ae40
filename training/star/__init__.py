"""STAR-VLM: a vision-language model that is asked about a marked pixel."""
