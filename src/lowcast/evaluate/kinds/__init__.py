"""Judge each output by its kind, since one norm over a whole tensor hides whatever is small or rare in it.

`rubric` is the way in. It learns each output's kind from the reference alone, and then compares any candidate by it.
`lineage` reads the graph, `masks` and `fields` read the reference's values, and `selections`, `discrete` and `parts`
do the comparing.
"""
