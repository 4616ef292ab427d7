"""From examples to token ids and labels."""
