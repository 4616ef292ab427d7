"""From files to records, examples, tokens and micro-batches."""
