"""Dense transcriptions of the published equations, as oracles for the sparse code.

They are pure functions that follow the dtype of their inputs and share no code with the library.
`W` is always the dense adjacency matrix, `W[s, t]` being the weight of the edge s -> t.
"""
