"""This room keeps examples from writing their data into the model."""
