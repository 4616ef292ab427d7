"""Tests a claimed epsilon by planting canaries, for `truetune audit`."""
