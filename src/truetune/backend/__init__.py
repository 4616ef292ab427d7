"""This room holds helpers for torch that know nothing of privacy."""
