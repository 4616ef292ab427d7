"""Holds what tasks need to turn records into token ids, and the store of the results."""
