"""Seeded damage to JSON and to bytes."""

import copy
import random

_NUMBERS = 0, -1, 1, 2, 0.5, -7.5, 400, 10**6, 2**31, 2**63, 10**30, 1e-320, 1e300, -1e300
_TEXTS = "", " ", "x", "0", "nan", "é/../\\", "\0", "EPSG:4326", "EPSG:0", "9999-12-31", "A" * 5000
_OTHERS = None, True, [], {}, [None], [[]], [0], ["x"], {"x": 1}, [0] * 6, [1e300] * 6


def mutated(content, generator: random.Random):
    """A copy with one value replaced, repeated or removed, and the path to that value."""
    content, path = copy.deepcopy(content), []
    parent = content
    while True:
        key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        path.append(key)
        if not (isinstance(value := parent[key], dict | list) and value):
            break
        if generator.random() < 0.15:
            break
        parent = value
    alike = _TEXTS if isinstance(value, str) else _NUMBERS
    if isinstance(value, list):
        alike = value[:1], value[1:], value * 2, value[::-1]
    parent[key] = copy.deepcopy(generator.choice(generator.choice([alike, alike, _TEXTS, _OTHERS])))
    if generator.random() < 0.15:
        del parent[key]
        return content, f"{path} removed"
    return content, f"{path} = {parent[key]!r:.60}"


def damaged(content: bytes, generator: random.Random) -> bytes:
    """Cut short, or with a few bytes changed, lost or added; mostly near the start."""
    place = int(len(content) ** generator.random()) - 1
    if generator.random() < 0.2:
        return content[:place]
    noise = generator.randbytes(generator.randrange(9))
    return content[:place] + noise + content[place + generator.choice([0, len(noise), 8]) :]
