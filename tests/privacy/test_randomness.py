import copy
import hmac
import pickle

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from truetune.errors import PrivacyError
from truetune.privacy.randomness import SecretKey


def read(stream, count=32):
    words = np.empty(count, np.uint8)
    stream.fill(words)
    return words.tobytes()


@pytest.mark.parametrize("offset", [0, 5, 16, 70_001])
def test_a_stream_is_aes_of_a_counter_from_any_offset(offset):
    secret = bytes(range(32))
    stream_key = hmac.digest(secret, b'["noise", 3, "w"]', "sha256")
    counters = b"".join(block.to_bytes(16, "big") for block in range(24_000))
    expected = Cipher(algorithms.AES(stream_key), modes.ECB()).encryptor().update(counters)
    stream = SecretKey(secret, is_insecure=True).stream("noise", 3, "w", offset)
    assert read(stream, 7) + read(stream, 300_000) == expected[offset : offset + 300_007]


def test_addresses_that_concatenate_alike_have_different_streams():
    key = SecretKey.insecure(0)
    addresses = [("a", 1, "1"), ("a", 11, ""), ("a1", 1, ""), ("a", 1, ""), ("b", 1, "")]
    assert len({read(key.stream(*address)) for address in addresses}) == len(addresses)


def test_fresh_keys_differ_and_insecure_keys_use_their_whole_seed():
    keys = [SecretKey.fresh(), SecretKey.fresh(), *map(SecretKey.insecure, [1, 1 + 2**32, 1])]
    first_bytes = [read(key.stream("noise", 0)) for key in keys]
    assert len(set(first_bytes)) == 4
    assert first_bytes[2] == first_bytes[4]
    assert [key.is_insecure for key in keys] == [False, False, True, True, True]


@pytest.mark.parametrize("store", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_key_cannot_be_stored(store):
    with pytest.raises(PrivacyError, match="cannot be stored"):
        store(SecretKey.fresh())


def test_printing_a_key_shows_nothing_of_it():
    assert repr(SecretKey.fresh()) == str(SecretKey.fresh())
