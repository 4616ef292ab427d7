"""Reads a YAML file of options into words, as if they had been typed as flags."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from truetune.errors import InputError


def read_config(path: Path) -> Iterator[tuple[int, str, list[str] | None]]:
    """Yields each key's line, name and words. A blank or null key has None for its words.

    Scalars stay as written, since YAML's own types read `2e-5` as text and `no` as false.
    """
    if (root := _compose(path)) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `flag: value` lines, such as `learning_rate: 1e-4`.")
    for key, value in root.value:
        line = key.start_mark.line + 1
        if key.tag.endswith(":merge"):
            raise InputError(f"{path}, line {line}: `<<` is not supported. Write each option out.")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        name, words = _word(key, path), [_word(item, path) for item in items]
        yield line, name, None if value.tag.endswith(":null") else words


def _compose(path: Path) -> yaml.Node | None:
    try:
        documents = list(yaml.compose_all(path.read_bytes(), Loader=yaml.SafeLoader))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.") from None
    if len(documents) > 1:
        raise InputError(
            f"{path}, line {documents[1].start_mark.line + 1}: a second YAML document begins. "
            "Remove the `---` before it."
        )
    return documents[0] if documents else None


def _word(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        line = node.start_mark.line + 1
        raise InputError(f"{path}, line {line}: options are not nested. Write `flag: value`.")
    return str(node.value)
