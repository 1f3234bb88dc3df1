"""Judge each output by its kind, since one norm over a whole tensor hides whatever is small or rare in it.

`rubric` is the way in. It learns each output's kind from the reference alone, and then compares any candidate by it.
`lineage`, `tail` and `clues` read the graph, and `masks` and `fields` read the reference's values. `selections`,
`discrete`, `numbers` and `parts` do the comparing. `criteria` and `floors` hold the result to a tolerance.
"""
