"""For Opacus users: change the import, and nothing else."""

from truetune.compat.opacus.data_loader import BatchMemoryManager
from truetune.compat.opacus.engine import PrivacyEngine

__all__ = ["BatchMemoryManager", "PrivacyEngine"]
