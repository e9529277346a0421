"""Move rows down a tree. Growth and `route` do it in the same way: by splitting lists of rows, shard by shard."""

# mypy: allow-untyped-defs

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxboost.data.bins import Bins, SparseCodes
from jaxboost.learner.cpu.state import Scratch, State, scratch_of
from jaxboost.learner.policy import LEFT
from jaxboost.native.jobs import Member, run_job
from jaxboost.native.structs import U16, U32, address_of, as_integers, call, callee, helper, prefetch
from jaxboost.simd import splat

MAX_SHARD_ROWS = 2**16
BLOCK_ROWS = 768  # rows that are summed at a time; that loop looks up to so many past a segment, to prefetch
# For each mask of 8 rows that go left: the byte order that puts those first, and the others after them in reverse.
_GOES_LEFT = np.arange(256)[:, None] >> np.arange(8) & 1
SHUFFLES = (2 * np.argsort(np.where(_GOES_LEFT, np.arange(8), 15 - np.arange(8)))[..., None] + [0, 1]).astype(np.uint8)


def table_state(bins: Bins) -> State:
    """A state that can move the rows of ``bins``, once it has a tree and segments."""
    n, binning, codes = bins.n_rows, bins.binning, bins.codes
    # Shards must not depend on the threads, since they fix the order in which weights are summed.
    n_shards = 1 if n < 8192 else 4 * -(-n // (4 * MAX_SHARD_ROWS)) if n >= 32768 else 2
    s = State(n_rows=n, n_shards=n_shards, shard_rows=-(-n // n_shards))
    s.update(n_features=binning.n_features, bin_offsets=binning.offsets, zero_bin=binning.zero_bin)
    s.update(is_categorical=binning.is_categorical, route_shard=address_of(route_shard), shuffles=SHUFFLES)
    s.allocate(rows=2 * n_shards * s.shard_rows + BLOCK_ROWS)
    if isinstance(codes, SparseCodes):
        s.update(indptr=codes.indptr, entries=codes.cells, partition=address_of(_partition_kernel(16, True)))
    else:
        partition = _partition_kernel(8 * codes.itemsize, False)
        s.update(codes=np.ascontiguousarray(codes).view(np.uint8), partition=address_of(partition))
    return s


@helper
def segment_rows(s: State, node: int, shard: int) -> U16:
    return s.rows + (2 * shard * s.shard_rows + s.segment_start[shard * s.capacity + node])


@helper
def select_rows(s: State, shard: int, by_mask: int, wanted: int) -> None:
    """Give the root all the rows of a shard, or ``by_mask`` those whose ``in_sample`` is ``wanted``."""
    first = shard * s.shard_rows
    rows, mask, size = s.rows + 2 * first, s.in_sample + first, min(s.shard_rows, s.n_rows - first)
    if by_mask:
        n, size = size, 0
        for row in range(n):
            rows[size] = row
            size += mask[row] == wanted
    else:
        for row in range(size):
            rows[row] = row
    s.segment_start[shard * s.capacity], s.segment_size[shard * s.capacity] = 0, size


@helper
def first_entry(entries: U32, start: int, end: int, cell: int) -> int:
    """The position of the first of the ascending ``entries[start:end]`` that is at least ``cell``."""
    size = end - start
    while size > 1:
        half = size >> 1
        start += half * (entries[start + half - 1] < cell)
        size -= half
    return start + (size > 0 and entries[start] < cell)


@helper
def _sparse_bin(s: State, row: int, feature: int) -> int:
    low, end = s.bin_offsets[feature], s.indptr[row + 1]
    at = first_entry(s.entries, s.indptr[row], end, low)
    return s.entries[at] - low if at < end and s.entries[at] < s.bin_offsets[feature + 1] else s.zero_bin[feature]


@intrinsic
def _part_block(typing_context, rows, bins, lowest, span, shuffles, front, back):
    """Write 8 rows to both ``front`` and ``back``, first those with ``0 <= bin - lowest < span``, and count those."""

    def generate(context, builder, signature, args):
        rows, bins, lowest, span, shuffles, *targets = args
        octets, halves = ir.VectorType(cgutils.int8_t, 16), ir.VectorType(ir.IntType(16), 8)
        bins = builder.load(builder.bitcast(bins, ir.VectorType(bins.type.pointee, 8).as_pointer()), align=1)
        lowest, last = (
            splat(builder, builder.trunc(x, halves.element), 8) for x in (lowest, builder.sub(span, span.type(1)))
        )
        goes_left = builder.icmp_unsigned("<=", builder.sub(builder.zext(bins, halves), lowest), last)
        mask = builder.zext(builder.bitcast(goes_left, cgutils.int8_t), cgutils.intp_t)
        order = builder.load(builder.gep(builder.bitcast(shuffles, octets.as_pointer()), [mask]), align=1)
        parted = rows = builder.load(builder.bitcast(rows, octets.as_pointer()), align=2)
        for i in map(cgutils.int32_t, range(16)):  # LLVM makes this one byte shuffle
            parted = builder.insert_element(parted, builder.extract_element(rows, builder.extract_element(order, i)), i)
        for target in targets:
            builder.store(parted, builder.bitcast(target, octets.as_pointer()), align=2)
        return builder.ctpop(mask)

    return types.int64(rows, bins, types.int64, types.int64, shuffles, front, back), generate


@functools.cache
def _partition_kernel(bits: int, sparse: bool) -> Any:
    def partition(s: State, w: Scratch, node: int, shard: int) -> None:
        """Split a segment: the left child's rows fill its place in the other list forwards, the right's backwards."""
        starts, sizes = s.segment_start + shard * s.capacity, s.segment_size + shard * s.capacity
        first, start, size, feature = shard * s.shard_rows, starts[node], sizes[node], s.feature[node]
        moved = start + s.shard_rows if start < s.shard_rows else start - s.shard_rows
        source, target = s.rows + (2 * first + start), s.rows + (2 * first + moved)
        # Reading all bins first keeps those loads from waiting on the stores, whose addresses depend on them.
        found = as_integers(w.bins, bits)
        if sparse:
            for i in range(size):
                later = s.indptr + (first + source[min(i + 16, size - 1)])
                for quarter in range(4):  # where its search will look
                    prefetch(s.entries + (later[0] + (later[1] - later[0]) * (2 * quarter + 1) // 8))
                found[i] = _sparse_bin(s, first + source[i], feature)
        else:
            column = as_integers(s.codes, bits) + (feature * s.n_rows + first)
            for i in range(size):
                found[i] = column[source[i]]
        missing_left = int(s.missing_left[node] == LEFT)
        lowest, span = 1 - missing_left, s.threshold[node] + missing_left  # the bins that go left
        if s.is_categorical[feature]:
            words, lowest, span = s.categories + node * s.n_words, 1, 1
            for i in range(size):
                code = max(found[i] - 1, 0)
                in_set = words[code >> 5] >> (code & 31) & 1
                found[i] = in_set if found[i] else missing_left
        shuffles, n_left, n_blocked = s.shuffles, 0, max(size - 8, 0) & -8  # two blocks must fit between the ends
        for i in range(0, n_blocked, 8):
            back = target + (size - 8 + n_left - i)
            n_left += _part_block(source + i, found + i, lowest, span, shuffles, target + n_left, back)
        for i in range(n_blocked, size):
            target[n_left] = target[size - 1 + n_left - i] = source[i]
            n_left += (lowest <= found[i]) & (found[i] < lowest + span)
        left, right = s.left[node], s.right[node]
        starts[left], sizes[left], starts[right], sizes[right] = moved, n_left, moved + n_left, size - n_left

    return callee(partition, bits, sparse)


@callee
def partition_batch(s: State, m: Member, task: int) -> None:
    """Split one shard's segments for one chunk of the batch."""
    shard, chunk = task // s.batch_chunks, task % s.batch_chunks
    for i in range(s.batch_size * chunk // s.batch_chunks, s.batch_size * (chunk + 1) // s.batch_chunks):
        call(s.partition, s, scratch_of(s, m), s.batch[i], shard)


@helper
def _descend(s: State, w: Scratch, shard: int, is_growing: int) -> None:
    """Make the splits that remain, and write each row's leaf."""
    first = shard * s.shard_rows
    leaf, row_weight = s.leaf + first, s.row_weight + first
    for node in range(s.n_nodes):
        if s.left[node] >= 0:
            if not (is_growing and s.is_parted[node]):
                call(s.partition, s, w, node, shard)
            continue
        segment = shard * s.capacity + node
        rows, size = segment_rows(s, node, shard), s.segment_size[segment]
        for i in range(size):
            leaf[rows[i]] = node
        if is_growing and s.is_weighted:
            weight = 0.0
            for i in range(size):
                weight += row_weight[rows[i]]
            s.segment_weight[segment] = weight


@callee
def label_shard(s: State, m: Member, shard: int) -> None:
    """Finish the rows that the tree was grown on."""
    _descend(s, scratch_of(s, m), shard, 1)


@callee
def route_shard(s: State, m: Member, shard: int) -> None:
    """Send the other rows down the finished tree."""
    select_rows(s, shard, s.is_sampled, 0)
    _descend(s, scratch_of(s, m), shard, 0)


@callee
def route(s: State, m: Member) -> None:
    run_job(s, m, s.route_shard, s.n_shards, 16 * s.n_rows)
