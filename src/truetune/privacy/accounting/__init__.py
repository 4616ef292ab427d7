"""Turns noise into epsilon and back. These four names are public."""

from truetune.privacy.accounting.calibration import noise_for
from truetune.privacy.accounting.epsilon import Phase, epsilon_of, epsilon_of_phases

__all__ = ["Phase", "epsilon_of", "epsilon_of_phases", "noise_for"]
