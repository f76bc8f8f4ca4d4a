"""This tree beside an earlier commit: in each order, in the ways that people run it, and in two processes."""

import argparse
import statistics

from aiotfrec import Shard

from contenders import Ours, PlainFor, open_stream
from measure import Worker, compare, print_header, print_row
from workloads import CORE, LABEL, WORKLOADS

ORDERS = {
    "in order": {},
    "shuffled, no index": {"shuffle": True, "indexed": False},
    "shuffled, indexed": {"shuffle": True, "indexed": True},
}


class Ranks(PlainFor):
    """Both ranks of two, one after the other."""

    def run(self, variant, epochs, consume):
        for rank in range(2):
            Ours(self.workload, self.files, shard=Shard(rank, 2, even=False), indexed=True).run(
                "", epochs, consume
            )


class Loader(PlainFor):
    def run(self, variant, epochs, consume):
        from aiotfrec.torch import TFRecordLoader

        for batch in open_stream(self.workload, self.files, epochs, TFRecordLoader):
            consume(batch["label"])


class Resumed(Ours):
    def run(self, variant, epochs, consume):
        with open_stream(self.workload, self.files, epochs) as batches:
            consume(next(batches)["label"])
        Ours(self.workload, self.files, state=batches.state_dict()).run("", epochs, consume)


WAYS = {
    "ranks": (Ranks, {}),
    "`TFRecordLoader`": (Loader, {}),
    "resumed": (Resumed, {}),
    '`on_corrupt="skip"`': (Ours, {"on_corrupt": "skip"}),
    "inferred features": (Ours, {"features": None}),
    "only the label": (Ours, {"features": LABEL}),
}


def ratio(commit, name, rounds, kind=Ours, backend="native", **options):
    files = WORKLOADS[name].files()
    workers = {title: Worker(kind, name, files, backend, title, **options) for title in (None, commit)}
    new, old = compare(name, workers, rounds).values()
    return new.per_second / old.per_second


def two_at_once(commit, name, rounds):
    files, seconds = WORKLOADS[name].files(), {None: [], commit: []}
    pairs = {title: [Worker(Ours, name, files, "native", title) for _ in range(2)] for title in seconds}
    pairs[commit][0].calibrate(0.5)
    for _ in range(1 + rounds):  # The first round warms up.
        for title, pair in pairs.items():
            for worker in pair:
                worker.connection.send(("", pairs[commit][0].epochs))
            seconds[title].append(max(worker.connection.recv().seconds for worker in pair))
    for worker in (*pairs[None], *pairs[commit]):
        worker.close()
    return statistics.median(seconds[commit][1:]) / statistics.median(seconds[None][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", default=CORE, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--rows", nargs="+", choices=["orders", "ways", "two", "portable"], default=["orders"]
    )
    arguments = parser.parse_args()
    commit, names, rounds = arguments.commit, arguments.workloads, arguments.rounds

    def row(title, measure, *more, **options):
        ratios = [measure(commit, name, rounds, *more, **options) for name in names]
        print_row(title, *(f"{each:.2f}" for each in (*ratios, statistics.geometric_mean(ratios))))

    print_header(f"Times {commit}", *names, "mean")
    for title, options in ORDERS.items() if "orders" in arguments.rows else ():
        row(title, ratio, **options)
    for title, (kind, options) in WAYS.items() if "ways" in arguments.rows else ():
        row(title, ratio, kind, **options)
    if "two" in arguments.rows:
        row("two processes", two_at_once)
    if "portable" in arguments.rows:
        row("portable back end", ratio, Ours, "portable")


if __name__ == "__main__":
    main()
