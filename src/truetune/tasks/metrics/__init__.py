"""The scores of `truetune evaluate` that take all predictions at once."""
