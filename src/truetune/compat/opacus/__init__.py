"""Offers the interface of Opacus, for loops that users write themselves."""
