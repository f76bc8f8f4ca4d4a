"""Which record comes when, and how far a stream has come. Integers only.

The order is a pure function of the seed, the epoch and the files' block table, so any rank can work
out its share without talking to the others, and a position is a few counters instead of buffered data.
Saved states depend on all of this, so the golden tests pin it. docs/shuffling.md describes the scheme.
"""
