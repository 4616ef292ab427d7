"""The errors that truetune raises on purpose. Each message says where, what and the way out."""


class InputError(ValueError):
    """A flag, file or model cannot be used as given. The command line exits with status 2."""


class PrivacyError(RuntimeError):
    """A refusal on grounds of privacy: going on would make the stated epsilon untrue."""


class TrainingError(RuntimeError):
    """A run that started could not finish. The command line exits with status 1."""


class RankError(RuntimeError):
    """Another rank failed first, and has said why. This one exits without a word."""


class Stopped(Exception):
    """The run was told to stop, and saved a checkpoint. The command line exits with status 143."""
