"""Change a model's batch size. A row is the part of a tensor that belongs to one member of the batch.

`job` runs the whole change. `axes` decides where the inputs have their batch, by asking `follow` to trace the rows
through the graph for each candidate. Where a node has the old size baked in, `follow` tries the rewrites of `repairs`,
`reshapes` and `squeezed`, and `resize` applies those that worked.
"""
