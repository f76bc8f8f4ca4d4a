"""The stages of a stream. Start reading at `build.py`, which joins them.

A stage is a coroutine function of an inbox, an outbox and its own arguments. It ends when its inbox
ends; if it raises, the error goes down its outbox behind the items that came before. Items are groups
of about 4 MiB, never single records, and each carries its position in the data and its memory leases.
A stage passes both on, even if it keeps none of the item's rows. Work on threads takes two stages: one
queues a future for each item, and the next awaits those in order, so no thread overtakes another.
"""
