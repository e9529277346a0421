"""Several rounds in one kernel call, for as long as they leave nothing to decide.

On a small table, the Python around a round costs as much as its tree. A stride calls the very kernels and row programs
that `Booster` calls, in the same order, so the model is the same to the last bit. It stops before a round whose step
is not accepted, and `Booster` then grows that round again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.bins import Bins
from jaxboost.learner.cpu import learner as cpu
from jaxboost.learner.cpu.state import DONE, START
from jaxboost.learner.cpu.state import State as TreeState
from jaxboost.learner.interface import Tree
from jaxboost.memory import data_address
from jaxboost.native.jobs import Member, Team
from jaxboost.native.structs import F64, I64, U8, Struct, address_of, call, call_rows, callee, copy_bytes, helper
from jaxboost.objectives.host_scores import VALUES, HostScores
from jaxboost.objectives.leaves import Shrinkage, newton_step
from jaxboost.objectives.passes import LARGEST
from jaxboost.objectives.row_loop import RowLoop
from jaxboost.objectives.row_loop import State as LoopState
from jaxboost.objectives.safe_step import is_accepted, wanted_decrease
from jaxboost.objectives.step import NewtonStep, View
from jaxboost.objectives.tuning import Tuning, tune
from jaxboost.training.assembly import Grown

_LONGEST = 32  # rounds
_LANES = 32  # the most rows that a row program takes at once, and so the fewest that it can be given
_RATE, _OWN_SHARE = map(Shrinkage._fields.index, ("rate", "own_share"))


class State(Struct):
    n_rounds: int
    seeds: I64
    rates: F64
    in_samples: U8  # a mask for each round, if the learner samples rows

    tuning: Tuning
    tune: int
    chooser: int  # the address of a row program, or 0, and its arrays
    chooser_table: I64
    learner: TreeState
    leaf_sums: LoopState
    newton_step: int
    newton_table: I64
    shrinkage: F64
    weight: F64
    values: F64
    decrease: F64
    far_to_go: F64
    derive: LoopState
    is_checked: int
    total: float

    has_valid: int
    router: TreeState
    valid: LoopState
    valid_factor: F64

    # Results. The trees' arrays are copied, one after another.
    n_done: int
    is_refused: int  # the last step that was tried
    sizes: I64
    totals: F64  # by round: training and validation
    n_fields: int
    fields: I64  # (n_fields, 3): the source, the target, and the bytes of a node


@helper
def _grow(s: State, m: Member) -> None:
    """As `NewtonStep.derivatives` and `CpuLearner.grow`."""
    t, tree = s.tuning, s.learner
    t.seed = tree.seed = s.seeds[s.n_done]
    call(s.tune, t, m)
    if s.chooser:
        call_rows(s.chooser, tree.n_rows, s.chooser_table)
    for i in range(tree.n_outputs):
        tree.sizes[i], tree.sizes[tree.n_outputs + i] = t.hess_size[i], t.grad_size[i]
        tree.reg_lambda[i] = t.reg_lambda[i]
    tree.min_child_weight, tree.row_hess, tree.noise_gain = t.min_child_weight, t.row_hess, t.noise_gain
    tree.stage, tree.in_sample = START, s.in_samples + s.n_done * tree.n_rows
    call(tree.advance, tree, m)


@helper
def _step(s: State, m: Member, n_nodes: int) -> bool:
    """As `SafeStep.advance`, where that trusts the Newton step."""
    s.leaf_sums.n_nodes, s.shrinkage[_RATE], s.shrinkage[_OWN_SHARE] = n_nodes, s.rates[s.n_done], s.tuning.own_share
    call(s.leaf_sums.run, s.leaf_sums, m)
    for node in range(n_nodes):
        s.weight[node] = s.learner.weight[node]
    call_rows(s.newton_step, max(n_nodes, _LANES), s.newton_table)
    call(s.derive.run, s.derive, m)
    sums, decrease, far_to_go, is_fine = s.derive.sums, 0.0, 0.0, True
    for node in range(n_nodes):
        decrease, far_to_go = decrease + s.decrease[node], far_to_go + s.far_to_go[node]
    for i in range(s.tuning.n_sums):
        is_fine &= abs(sums[i]) < LARGEST
    if not is_fine or (s.is_checked and not is_accepted(s.total, sums[0], wanted_decrease(decrease, far_to_go))):
        return False
    for i in range(s.tuning.n_sums):
        s.tuning.sums[i] = sums[i]
    s.total = min(sums[0], s.total) if s.is_checked else sums[0]
    _commit(s.derive)
    return True


@helper
def _commit(loop: LoopState) -> None:
    loop.buffers[0], loop.buffers[1] = loop.buffers[1], loop.buffers[0]


@helper
def _validate(s: State, m: Member, n_nodes: int) -> float:
    s.router.n_nodes, k = n_nodes, s.tuning.k
    call(s.router.route, s.router, m)
    for i in range(n_nodes * k):
        s.valid.values[i] = s.values[i] * s.valid_factor[i % k]
    call(s.valid.run, s.valid, m)
    _commit(s.valid)
    return s.valid.sums[0]


@callee
def _run(s: State, m: Member) -> None:
    n_copied = 0
    while s.n_done < s.n_rounds:
        _grow(s, m)
        n_nodes = s.learner.n_nodes
        if s.learner.stage != DONE:
            break
        if not _step(s, m, n_nodes):
            s.is_refused = 1
            break
        s.totals[2 * s.n_done], s.sizes[s.n_done] = s.total, n_nodes
        s.totals[2 * s.n_done + 1] = _validate(s, m, n_nodes) if s.has_valid else np.nan
        for i in range(s.n_fields):
            field = s.fields + 3 * i
            copy_bytes(field[1] + n_copied * field[2], field[0], n_nodes * field[2])
        n_copied += n_nodes
        s.n_done += 1


class Parts(NamedTuple):
    """What a stride is wired to. It is good for as long as they stay the same objects."""

    view: View
    learner: cpu.CpuLearner
    nodes: Tree
    leaf_sums: RowLoop
    room: np.ndarray  # for those sums
    derive: RowLoop
    valid: RowLoop | None


def compile_stride() -> None:
    """So that the first fit does the compiling, however short it is, and not a later one."""
    address_of(_run)


def parts_of(step: NewtonStep, outputs: np.ndarray, learner: Any, valid: Any) -> Parts | None:
    """Call it after a round of such a tree. None if some part of that round had no machine code."""
    scores = step.scores
    assert isinstance(scores, HostScores)
    if scores.loss.n < _LANES or step.kind == "full" or learner.state.is_monotone:
        return None
    derive, validate = scores.whole_loop(scores.last), None if valid is None else valid.whole_loop(VALUES)
    if derive is None or (valid is not None and validate is None):
        return None
    leaf_sums = scores.leaf_loop()
    leaf_sums.reserve(max(learner.state.capacity, _LANES))
    return Parts(step.view(outputs), learner, learner.nodes, leaf_sums, leaf_sums.state.sums, derive, validate)


class Stride:
    """For trees that move ``outputs``. It is of no use unless it ``is_possible``."""

    def __init__(self, step: NewtonStep, outputs: np.ndarray, parts: Parts, valid_bins: Bins | None) -> None:
        self.parts, self._step, self._outputs = parts, step, outputs
        view, learner, k = parts.view, parts.learner, step.scores.loss.k
        size, self._team = max(learner.state.capacity, _LANES), Team(learner.state.n_threads, learner.cycles)
        s = self._state = State(tuning=view.tuning, tune=address_of(tune), learner=learner.state)
        s.update(leaf_sums=parts.leaf_sums.state, derive=parts.derive.state, is_checked=step.counts_rows)
        s.allocate(weight=size, decrease=size, far_to_go=size, sizes=_LONGEST, totals=2 * _LONGEST)
        s.update(values=np.zeros((size, k)), shrinkage=np.zeros(len(Shrinkage._fields)))
        self._scales, self._valid_values = view.scales.copy(), np.zeros((size, k))
        if parts.valid is not None and valid_bins is not None:
            s.update(has_valid=1, valid=parts.valid.state, router=cpu.router(valid_bins, learner.state.n_threads))
            cpu.follow(s.router, parts.nodes)
        self.is_possible = self._link_programs(size)
        if not self.is_possible:
            return
        sources = [array for array in (*parts.nodes, s.values) if array is not None]
        copies = [np.empty((_LONGEST * size, *array.shape[1:]), array.dtype) for array in sources]
        fields = [(*map(data_address, pair), pair[0][:1].nbytes) for pair in zip(sources, copies)]
        self._trees, self._values = Tree._make([*copies[:-1], None]), copies[-1]
        s.update(fields=fields, n_fields=len(fields))

    def most_rounds(self) -> int:
        return min(_LONGEST, self._team.most_units())

    def run(self, seeds: Sequence[int], rates: Sequence[float], masks: Any, valid_factor: np.ndarray) -> Any:
        """A round for each seed, or fewer. Gives their trees, if any, and each one's training and validation totals."""
        s, step, parts, tree = self._state, self._step, self.parts, self.parts.learner.state
        self._scales[:], s.shrinkage[:] = parts.view.scales, step.shrinkage(0.0, s.tuning)
        s.update(seeds=seeds, rates=rates, in_samples=masks, valid_factor=valid_factor, total=step.total)
        s.update(n_rounds=len(seeds), n_done=0, is_refused=0)
        tree.reg_alpha[:] = parts.view.reg_alpha[: tree.n_outputs]
        tree.update(grad=self._columns[0], hess=self._columns[1], gamma=step.gamma, is_sampled=masks is not None)
        s.leaf_sums.update(is_moved=0, leaf=tree.leaf)
        s.derive.update(is_moved=1, leaf=tree.leaf, values=s.values)
        if s.has_valid:
            s.valid.update(is_moved=1, leaf=s.router.leaf, values=self._valid_values)
        self._team.run(address_of(_run), s, len(seeds))
        step.resume(s.total, bool(s.is_refused))
        sizes = s.sizes[: s.n_done].tolist()
        nodes = slice(sum(sizes))
        grown = Grown(self._trees.copy_of(nodes), self._values[nodes].copy(), self._outputs, step.gain_unit, sizes)
        return grown, s.totals[: 2 * s.n_done].reshape(-1, 2).tolist()

    def _link_programs(self, size: int) -> bool:
        s, scores, (choose, shared) = self._state, self._step.scores, self.parts.view.choice()
        self._columns: Sequence[np.ndarray] = scores.grad, scores.hess
        if choose is not None:
            if (chooser := choose.program(self._columns, shared)) is None:
                return False
            inputs, self._columns = (*self._columns, *shared), choose(self._columns, shared)
            s.update(chooser=chooser.address, chooser_table=[*map(data_address, (*inputs, *self._columns))])
        by_leaf = self.parts.room[: size * s.leaf_sums.node_size].reshape(size, -1), s.weight
        shared = self._scales, s.shrinkage, s.tuning.ridge, s.weight[:1]
        if (program := newton_step.program(by_leaf, shared)) is None:
            return False
        table = map(data_address, (*by_leaf, *shared, s.values, s.decrease, s.far_to_go))
        s.update(newton_step=program.address, newton_table=list(table))
        return True
