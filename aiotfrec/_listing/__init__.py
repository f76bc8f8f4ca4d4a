"""From a pattern to files, through a `Storage`.

`find` expands a caller's paths, folders, globs and name@N. `names` says what a name means, and `contents`
looks into a file whose name leaves a doubt. `faults` says whether the result is one whole data set, for which
`shard_sets` finds the gaps and duplicates.
"""
