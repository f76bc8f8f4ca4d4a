"""Concurrency tools that know nothing of records.

Every task has an owner, a `Coordinator`, which stops its tasks by cancellation and reports the first
error. Every stream or job has its own event loop on a `LoopThread`, and makes its blocking calls on
daemon threads, so a stuck read can hold up neither the caller nor the interpreter's exit. `Channel`
joins the pipeline's stages, and `Budget` bounds what is in flight between them. `FIFOQueue`,
`RandomShuffleQueue` and `QueueRunner` are the public TensorFlow 1 queues, which the pipeline does not use.
"""
