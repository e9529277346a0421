"""The one boosting loop. It advances one booster, or several in step, as for the folds of a cross-validation."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxboost.model.forest import Forest
from jaxboost.model.model import Model
from jaxboost.training.booster import Booster, Record
from jaxboost.training.calibration import Calibration

History = dict[str, dict[str, list[float]]]

_QUIET_SECONDS = 2.0  # a shorter fit shows no progress bar
_BRIEF_SECONDS = 0.05  # rounds are run together for about this long, which is what Ctrl-C may wait for


@dataclass(frozen=True, eq=False)
class State:
    """What a callback sees after a round."""

    iteration: int  # the number of rounds so far
    history: History
    _build: Callable[[], Model]

    @cached_property
    def model(self) -> Model:
        """The model after this round; the mean of the folds' models if there are several."""
        return self._build()


class Loop:
    """Runs boosters until the rounds are done, the validation score stalls for ``patience``, or a callback stops."""

    def __init__(
        self, boosters: Sequence[Booster], n_rounds: int, patience: int | None, calibration: Calibration | None = None
    ) -> None:
        self.boosters, self._most, self._patience, self._calibration = boosters, n_rounds, patience, calibration
        self._job, self._settings = boosters[0].job, boosters[0].settings
        self.interrupted = False
        self._metric = self._settings.early_stopping_metric or "loss"
        self._sign = -1 if any(m.maximize and m.name == self._metric for m in self._settings.metrics) else 1
        sizes = np.array([1.0 if b.valid is None else b.valid_weight for b in boosters])
        self._shares = (sizes / sizes.sum()).tolist()
        self._clear()
        self._has_callbacks = any(self._job.engine.cluster.gather(bool(self._settings.callbacks)))

    @property
    def n_kept(self) -> int:
        """The rounds that the model keeps."""
        return self.done if self._patience is None else self.best or self.done

    def run(self) -> "Loop":
        """On Ctrl-C, the KeyboardInterrupt carries the rounds so far as its ``model``."""
        bar, verbose, started, pace = None, self._settings.verbose, time.monotonic(), _BRIEF_SECONDS
        try:
            while self.done < self._most and not self._stalled() and not self.interrupted:
                n_rounds, before = self._rounds_at_once(pace), time.perf_counter()
                for booster in self.boosters:
                    booster.advance(n_rounds)
                pace = (time.perf_counter() - before) / n_rounds
                self._catch_up()
                self._call_back()
                if bar is None and (verbose or (verbose is None and time.monotonic() - started > _QUIET_SECONDS)):
                    bar = self._progress_bar()
                if bar is not None:
                    bar.set_postfix_str(self._latest(), refresh=False)
                    bar.update(self.done - bar.n)
        except KeyboardInterrupt as interrupt:
            self._clear()  # a round may have been half taken in
            self._catch_up()
            interrupt.model = self.model(alone=True)  # type: ignore[attr-defined]
            interrupt.add_note("The rounds so far are this exception's `model`: at a prompt, sys.last_value.model.")
            raise
        finally:
            if bar is not None:
                bar.close()
        return self

    def history(self, member: int | None = None) -> History:
        """One booster's history, or the mean of all."""
        if member is None:
            return {name: {key: list(v) for key, v in series.items()} for name, series in self._history.items()}
        history = self._earlier_history()
        for each in self.boosters[member].rounds[: self.done]:
            _append(history, each.record)
        return history

    def model(
        self,
        member: int | None = None,
        n_rounds: int | None = None,
        shares: dict[Booster, float] | None = None,
        alone: bool = False,
    ) -> Model:
        """One booster's model, or the mean of all, or a blend by ``shares`` of boosters that may be another loop's.

        Every process must ask for it, unless this one does so ``alone``.
        """
        job, prior = self._job, self._job.prior
        own = self.boosters if member is None else self.boosters[member : member + 1]
        shares = shares or dict.fromkeys(own, 1 / len(own))
        boosters = list(shares)
        stopped = n_rounds is None and self._patience is not None and self.best > 0
        n_rounds, history = self.n_kept if n_rounds is None else n_rounds, self.history(member)
        forests = [booster.forest(n_rounds) for booster in boosters]
        if len(forests) > 1:
            scaled = zip(forests, shares.values(), strict=True)
            forests = [Forest.average([replace(f, value=f.value * (share * len(shares))) for f, share in scaled])]
        forest = forests[0] if self._calibration is None else self._calibration.corrected(forests[0])
        n_stages = n_rounds + 1 if jax.tree.leaves(boosters[0].start_params) else 1
        by_booster = [[booster.params(r) for r in range(n_stages)] for booster in boosters]
        stacked = [jax.tree.map(lambda *rounds: np.stack(rounds), *rounds) for rounds in by_booster]
        params = jax.tree.map(lambda *members: np.mean(members, axis=0), *stacked)
        base = np.mean([booster.origin.base for booster in boosters], axis=0)
        if prior is not None:
            forest, base = Forest.concatenate([prior.forest, forest]), prior.base
            params = jax.tree.map(lambda old, new: np.concatenate([old, new[1:]]), prior.params, params)
        if not alone:
            leaves, structure = jax.tree.flatten((forest, base, params))
            forest, base, params = jax.tree.unflatten(structure, job.engine.cluster.agreed(leaves))
        return Model(
            forest=forest,
            schema=job.schema,
            base=base,
            scalar=job.objective.n_outputs is None,
            outputs=job.objective.outputs,
            objective=job.objective,
            loss_kwargs=self._settings.loss_kwargs,
            params=params,
            history=history,
            best_iteration=forest.n_rounds if stopped else None,
            best_score=history["valid"][self._metric][forest.n_rounds - 1] if stopped else None,
            state=boosters[0].rounds[n_rounds - 1].state if len(boosters) == 1 and n_rounds else {},
            n_jobs=self._settings.n_jobs,
        )

    def _earlier_history(self) -> History:
        """A continued model's history, with NaN for what it did not record, so that entry r stays round r."""
        first, earlier = self.boosters[0].first, self._job.prior.history if self._job.prior else {}
        keys = ["loss", *(metric.name for metric in self._settings.metrics)]
        return {
            name: {key: [*earlier.get(name, {}).get(key, []), *[np.nan] * first][:first] for key in keys}
            for name in (["train"] if self.boosters[0].valid is None else ["train", "valid"])
        }

    def _clear(self) -> None:
        self.done, self.best, self._history = 0, 0, self._earlier_history()
        self.watched: list[float] = []  # the score that decides when to stop, by round; lower is better

    def _catch_up(self) -> None:
        """Take in the rounds that every booster has done."""
        for rounds in zip(*[booster.rounds[self.done :] for booster in self.boosters]):
            self._record([each.record for each in rounds])

    def _record(self, record: Sequence[Record]) -> None:
        mean = record[0]
        if len(record) > 1:
            mean = {
                name: {key: sum([w * each[name][key] for w, each in zip(self._shares, record)]) for key in keys}
                for name, keys in mean.items()
            }
        _append(self._history, mean)
        self.done += 1
        if "valid" in mean:
            score, watched = self._sign * mean["valid"][self._metric], self.watched
            watched.append(score)
            # Gains at the level of rounding would keep a noiseless fit going for ever.
            bar = watched[self.best - 1] - 1e-12 * abs(watched[0] - score) if self.best else np.inf
            if np.isfinite(score) and not score >= bar:
                self.best = len(watched)

    def _rounds_at_once(self, pace: float) -> int:
        """As many as cannot pass a reason to stop or to look, at ``pace`` seconds each. It changes no result."""
        done = self.done
        n_rounds = min(self._most - done, int(_BRIEF_SECONDS / max(pace, 1e-6)))
        if self._patience is not None:
            n_rounds = min(n_rounds, self.best + self._patience - done)
        if self._has_callbacks or self._job.engine.cluster.size > 1 or not n_rounds:
            n_rounds = 1
        return n_rounds if self._calibration is None else self._calibration.before_rounds(done, n_rounds)

    def _stalled(self) -> bool:
        return self._patience is not None and self.done - self.best >= self._patience

    def _call_back(self) -> None:
        if self._has_callbacks:
            done, cluster = self.done, self._job.engine.cluster
            state = State(self.boosters[0].first + done, self.history(), lambda: self._snapshot(done))
            with self._job.paused():
                answers = [callback(state) for callback in self._settings.callbacks or ()]
            self.interrupted = any(cluster.gather(any(map(_is_true, answers))))

    def _snapshot(self, n_rounds: int) -> Model:
        model = self.model(n_rounds=n_rounds, alone=True)
        for series in model.history.values():
            for values in series.values():
                del values[model.n_estimators :]
        return model

    def _latest(self) -> str:
        return ", ".join(f"{name} {series[self._metric][-1]:.5g}" for name, series in self._history.items())

    def _progress_bar(self) -> Any:
        from tqdm.auto import tqdm

        verbose, total = self._settings.verbose, self._most if self._patience is None else None
        disable = False if verbose else None  # None: only on a terminal, so logs stay clean
        return tqdm(total=total, initial=self.done - 1, unit=" rounds", disable=disable, leave=bool(verbose))


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a fit: a callback may happen to return a count, as ``file.write`` does."""
    return getattr(answer, "dtype", type(answer)) in (bool, np.bool_) and bool(answer)


def _append(history: History, record: Record) -> None:
    for name, values in record.items():
        for key, value in values.items():
            history[name][key].append(value)
