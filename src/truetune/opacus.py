"""For Opacus users: change the import, and nothing else."""

from truetune.compat.engine import PrivacyEngine
from truetune.compat.loader import BatchMemoryManager

__all__ = ["BatchMemoryManager", "PrivacyEngine"]
