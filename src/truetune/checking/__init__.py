"""This room compares a set-up with the reference, and says what is wrong with it."""
