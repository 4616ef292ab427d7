"""Secret random bytes, addressed so that any process can read any part of them on its own."""

import hashlib
import hmac
import json
import operator
import secrets
from collections.abc import Callable
from typing import NoReturn, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from truetune.errors import PrivacyError

_AES_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(1 << 18))  # encrypting zeros yields the key stream


class Stream:
    """A reader of one AES-256 counter-mode key stream, for use by one thread."""

    def __init__(self, stream_key: bytes, offset: int) -> None:
        block, into_block = divmod(offset, _AES_BLOCK_BYTES)
        counter = modes.CTR(block.to_bytes(_AES_BLOCK_BYTES, "big"))
        self._cipher = Cipher(algorithms.AES(stream_key), counter).encryptor()
        self._cipher.update(bytes(into_block))

    def fill(self, words: np.ndarray) -> None:
        """Overwrites a contiguous array with the next bytes of the stream."""
        target = words.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            piece = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)


class SecretKey:
    """The source of a run's draws and noise. It cannot be printed, copied or pickled."""

    __slots__ = ("_secret", "is_insecure")

    def __init__(self, secret: bytes, *, is_insecure: bool) -> None:
        self._secret = secret
        self.is_insecure = is_insecure

    @classmethod
    def fresh(cls) -> Self:
        """256 bits from the operating system."""
        return cls(secrets.token_bytes(32), is_insecure=False)

    @classmethod
    def shared(cls, from_first_rank: Callable[[bytes], bytes]) -> Self:
        """One fresh key for all ranks, so that they draw one batch and add one noise."""
        return cls(from_first_rank(secrets.token_bytes(32)), is_insecure=False)

    @classmethod
    def insecure(cls, seed: int) -> Self:
        """A key for tests. Whoever knows the seed can subtract the noise, so no epsilon holds."""
        return cls(hashlib.sha256(f"insecure seed {seed}".encode()).digest(), is_insecure=True)

    def stream(self, purpose: str, step: int, name: str = "", offset: int = 0) -> Stream:
        """The stream of (purpose, step, name), from byte `offset`. Streams are independent."""
        address = json.dumps([purpose, operator.index(step), name]).encode()
        return Stream(hmac.digest(self._secret, address, "sha256"), offset)

    def token(self, purpose: str, step: int = 0, name: str = "") -> str:
        """32 hexadecimal digits that may be shown, as they say nothing of any other stream."""
        words = np.empty(16, np.uint8)
        self.stream(purpose, step, name).fill(words)
        return words.tobytes().hex()

    def __repr__(self) -> str:
        return f"<SecretKey, {'insecure' if self.is_insecure else 'fresh'}>"

    def __reduce__(self) -> NoReturn:
        raise PrivacyError(
            "The privacy key cannot be stored or copied: whoever holds it can subtract the noise. "
            "Make a new one with SecretKey.fresh()."
        )
