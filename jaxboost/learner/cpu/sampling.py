"""Random numbers that depend only on a seed and a position, and the features that a tree or a node may use."""

import math

import numpy as np

from jaxboost.learner.cpu.state import State
from jaxboost.native.structs import U8, callee, helper

# What a stream of random numbers is for.
TREE_FEATURES, NODE_FEATURES, NOISE, THRESHOLDS = range(4)


@helper
def mix(seed: int, position: int) -> int:
    """32 random bits."""
    bits = np.uint32((seed + position) * 0x9E3779B1)
    bits = np.uint32((bits ^ (bits >> 15) ^ seed) * 0x85EBCA6B)
    return int(np.int64(np.uint32((bits ^ (bits >> 13)) * 0xC2B2AE35)))


@helper
def uniform(seed: int, position: int) -> float:
    """A number in (0, 1)."""
    return (mix(seed, position) + 0.5) * 2.0**-32


@helper
def split_noise(s: State, node: int, feature: int) -> float:
    stream = mix(s.seed, 4 * node + NOISE)
    radius = math.sqrt(-2.0 * math.log(uniform(stream, 2 * feature)))
    return s.split_noise * s.noise_gain * radius * math.cos(2.0 * math.pi * uniform(stream, 2 * feature + 1))


@helper
def sample_features(s: State, offered: U8, chosen: U8, share: float, purpose: int) -> None:
    """Choose ``share`` of the offered features, rounded down but at least one, all subsets being equally likely."""
    remaining, stream = 0, mix(s.seed, purpose)
    for feature in range(s.n_features):
        remaining += offered[feature]
    needed = max(1, int(share * remaining + 1e-9))
    for feature in range(s.n_features):
        is_offered = offered[feature]
        take = is_offered & (uniform(stream, feature) * remaining < needed)
        chosen[feature] = take
        needed -= take
        remaining -= is_offered


@callee
def choose_features(s: State, node: int) -> None:
    """Sample the node's features from those of the tree that the interaction constraints allow."""
    d, parent = s.n_features, s.parent[node]
    offered, chosen = s.tree_features, s.slot_features + s.slot[node] * d
    if s.n_sets:
        for feature in range(d):
            chosen[feature] = 0
        for i in range(s.n_sets):
            members = s.interactions + i * d
            is_open = s.open_sets[parent * s.n_sets + i] & members[s.feature[parent]] if node else 1
            s.open_sets[node * s.n_sets + i] = is_open
            for feature in range(d * is_open):
                chosen[feature] |= members[feature] & offered[feature]
        offered = chosen
    sample_features(s, offered, chosen, s.colsample_bynode, 4 * node + NODE_FEATURES)
