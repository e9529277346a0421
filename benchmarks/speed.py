"""Race every booster on every task, and print the tables of docs/benchmarks.md.

python benchmarks/speed.py [TASK | predict ...] [--peers NAME,NAME] [--threads N]

Binning is timed; compiling is not. With several outputs, our time is that to reach the peer's held-out loss.
A noisy machine changes its pace within a race, so we and the closest peer then run again, in turns.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import numpy as np
from peers import PEERS, Unsupported, jaxboost_model
from tasks import TASKS, simulated


def timed(work, seconds=3.0):
    """The result and the least time of up to five runs within about ``seconds``."""
    time.sleep(0.3)  # the threads of the booster before may still be spinning
    times = []
    while len(times) < 5 and sum(times) < seconds:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, min(times)


def in_turns(ours, theirs, seconds=30.0):
    """Both times in each of three to nine turns."""
    turns = []
    while len(turns) < 3 or (len(turns) < 9 and np.sum(turns) < seconds):
        turns.append([timed(work, 0.3)[1] for work in (ours, theirs)])
    return np.array(turns).T


def fitted_peers(task, names):
    for name in names:
        try:
            yield name, *timed(partial(PEERS[name], task))
        except (Unsupported, ModuleNotFoundError):
            continue


def race(label, task, goal, names):
    jaxboost_model(replace(task, rounds=10))
    model, ours = timed(partial(jaxboost_model, task), 6.0)
    loss, rows = task.score(model.predict(task.X_test)), []
    if task.outputs:
        long = jaxboost_model(replace(task, rounds=6 * task.rounds))
        curve = np.array([task.score(stage) for stage in long.staged_predict(task.X_test)])
    for name, predict, seconds in fitted_peers(task, names):
        theirs, fit, needed = task.score(predict(task.X_test)), partial(jaxboost_model, task), ours
        if task.outputs and curve.min() <= theirs:
            fit = partial(jaxboost_model, replace(task, rounds=int(np.argmax(curve <= theirs)) + 1))
            needed = timed(fit, 1.0)[1]
        elif task.outputs:
            needed = np.inf
        rows.append((seconds / needed, name, theirs, fit))
    (ratio, name, _, fit), *further = sorted(rows)
    if not ratio:
        return print(f"| {label} | never reaches the loss of {name} |")
    own, peer = in_turns(fit, partial(PEERS[name], task))
    ratios = "**{1:.1f}** ({0:.1f} to {2:.1f})".format(*np.quantile(peer / own, [0, 0.5, 1]))
    quality = "".join(f"{loss / row[2]:.3f}" for row in rows if row[1] == "XGBoost")
    others = ", ".join(f"{row[1]} {row[0]:.1f}" for row in further)
    times = f"{np.median(own):.2f} | {name} {np.median(peer):.2f}"
    print(f"| {label} | {times} | {ratios} | {goal} | {quality} | {others} |", flush=True)


def race_prediction(names, threads):
    task = simulated(100_000, 28, "squared", threads=threads)
    fitted = {name: predict for name, predict, _ in fitted_peers(task, names)} | {"ours": jaxboost_model(task).predict}
    single = [task.X_test[i : i + 1].copy() for i in range(500)]
    for label, batches, goal in (("predict 100k rows", [task.X_test], 2), ("predict one row", single, 1)):
        times = {
            name: timed(lambda f=f, batches=batches: [f(rows) for rows in batches])[1] / len(batches)
            for name, f in fitted.items()
        }
        ours, order = times.pop("ours"), sorted(times, key=lambda name: (name == "CatBoost", times[name]))
        others = ", ".join(f"{name} {times[name] / ours:.1f}" for name in order[1:])
        best = times[order[0]]
        print(f"| {label} | {ours:.2g} | {order[0]} {best:.2g} | **{best / ours:.1f}** | {goal} | | {others} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "predict"])
    parser.add_argument("--peers", type=lambda text: text.split(","), default=list(PEERS))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print("| task | ours, s | closest peer, s | ratio | goal | loss / XGBoost's | other ratios |\n" + "|---" * 7 + "|")
    for label in options.tasks:
        if label == "predict":
            race_prediction(options.peers, options.threads)
        else:
            make, goal = TASKS[label]
            race(label, replace(make(), threads=options.threads), goal, options.peers)
