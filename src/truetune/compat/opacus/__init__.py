"""The interface of Opacus, for loops that users write themselves."""
