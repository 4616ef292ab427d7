"""Takes records and prompts through the task of a given name."""

from truetune.data.tokenization import tokenize as tokenization
from truetune.tasks.registry import task_named


class Tokenized(list):
    counts: tokenization.DropCounts


def tokenize(records, tokenizer, task, max_length, labels=None):
    encoding = tokenization.Encoding(tokenizer, max_length, labels)
    examples = Tokenized(tokenization.tokenize(records, task_named(task), encoding))
    examples.counts = encoding.counts
    return examples


def encode_prompt(prompt, tokenizer, task, max_length, kind="pairs"):
    encoding = tokenization.Encoding(tokenizer, max_length)
    return task_named(task).encode_prompt(prompt, encoding, kind)
